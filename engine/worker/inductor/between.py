"""Probes sizes between a target's cases, at which a replacement for a range is checked too."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core.plan import Region
from kernelopt.engine.worker.errors import UserCodeError, blame_user
from kernelopt.engine.worker.inductor.tap import Taps
from kernelopt.engine.worker.inductor.trace import Found, Trace
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device

MAX_PROBES = 3

Choice = Callable[[int, int], int]


def _choose_odd(low: int, high: int) -> int:
    return min(high, (low + high) // 2 | 1)


def _choose_multiple(low: int, high: int) -> int:
    """Choose a size for a model whose sizes must be multiples of something."""
    unit = math.gcd(low, high) or 1
    return low + (high - low + unit) // (2 * unit) * unit


def trace_probes(workload: Workload, compiled: Callable[..., Any], taps: Taps) -> Iterator[Trace]:
    """Trace the same compiled code on inputs between each two neighbouring cases."""
    cases = sorted(workload.cases, key=lambda c: -sum(map(Tensor.numel, c.tensors().values())))
    for high, low in itertools.islice(itertools.pairwise(cases), MAX_PROBES):
        for choose in (_choose_odd, _choose_multiple):
            trace = None
            with device.tolerate("a size between two cases", UserCodeError, torch.OutOfMemoryError):
                if not (case := between(low, high, choose)):
                    break
                with blame_user(workload.root), torch.compiler.set_stance("fail_on_recompile"):
                    trace = Trace(taps, functools.partial(workload.call, compiled, case))
            if trace:
                yield trace
                break


def between(low: Case, high: Case, choose: Choice = _choose_odd) -> Case | None:
    """Return a case of sizes in between, or None unless each low tensor fits in its high one."""
    small, large = low.tensors(), high.tensors()
    if small.keys() != large.keys() or not all(_fits(small[n], t) for n, t in large.items()):
        return None
    partners = {id(tensor): small[name] for name, tensor in large.items()}

    @functools.cache
    def resize(tensor: Tensor) -> Tensor:
        partner = partners[id(tensor)]
        pairs = zip(partner.shape, tensor.shape, strict=True)
        shape = [choose(a, b) if a < b else b for a, b in pairs]
        part = tensor.detach()[tuple(map(slice, shape))].clone()
        if not (tensor.is_floating_point() or tensor.is_complex()):
            # The larger case's indices may point past the cut, which on a GPU ends the process.
            part.copy_(_stretch(partner, shape))
        return part.requires_grad_(tensor.requires_grad)

    return high.map(resize)


def _fits(small: Tensor, large: Tensor) -> bool:
    pairs = zip(small.shape, large.shape, strict=False)
    return small.ndim == large.ndim and all(a == b or 0 < a < b for a, b in pairs)


def _stretch(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Grow a tensor by repeating neighbours, so that offsets stay in order."""
    for axis, size in enumerate(shape):
        places = torch.arange(size, device=tensor.device) * tensor.shape[axis] // max(1, size)
        tensor = tensor.index_select(axis, places)
    return tensor


def group_by_range(found: Sequence[Found], probed: Sequence[Found]) -> list[Found]:
    """Let each region stand for those that the same wrapper lines launch at smaller sizes."""
    seen = {each.region.id for each in found}
    extra = [
        replace(p, region=replace(p.region, starts=())) for p in probed if p.region.id not in seen
    ]
    smaller: dict[Found, list[Region]] = {}
    for each in sorted([*found, *extra], key=lambda each: each.region.sizes, reverse=True):
        if top := next((top for top in smaller if _stands_for(top, each)), None):
            smaller[top].append(each.region)
        elif each.region.starts:
            smaller[each] = []
    return [
        replace(top, region=replace(top.region, smaller=tuple(smaller[top])))
        for top in found
        if top in smaller
    ]


def _stands_for(top: Found, other: Found) -> bool:
    is_within = all(map(operator.le, other.region.sizes, top.region.sizes))
    return is_within and other.windows <= top.windows and not top.region.library

"""Probes sizes between a target's cases, at which a replacement for a range is checked too."""

import functools
import itertools
import math
import operator
from collections import Counter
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
MIN_BATCH = 2  # of a library call. A dimension of 1 may have any stride

Choice = Callable[[int, int], int]


def _choose_ragged(low: int, high: int) -> int:
    """Choose an odd size that has no factor in common with both, so that the range has no gaps."""
    if low > high:  # the case with fewer elements is the longer one here
        return high | 1
    odd = range((low + high) // 2 | 1, high, 2)
    return next((size for size in odd if math.gcd(size, low, high) == 1), high - 1)


def _choose_multiple(low: int, high: int) -> int:
    """Choose a size for a model whose sizes must be multiples of something."""
    unit = math.gcd(low, high) or 1
    return min(high, low + (high - low + unit) // (2 * unit) * unit)


def _count_elements(case: Case) -> int:
    return sum(map(Tensor.numel, case.tensors().values()))


def trace_probes(workload: Workload, compiled: Callable[..., Any], taps: Taps) -> Iterator[Trace]:
    """Trace the same compiled code on inputs between each two neighbouring cases."""
    cases = sorted(workload.cases, key=_count_elements, reverse=True)
    for high, low in itertools.islice(itertools.pairwise(cases), MAX_PROBES):
        for choose in (_choose_ragged, _choose_multiple):
            trace = None
            with device.tolerate("a size between two cases", UserCodeError, torch.OutOfMemoryError):
                if not (case := between(low, high, choose)):
                    continue
                with blame_user(workload.root), torch.compiler.set_stance("fail_on_recompile"):
                    trace = Trace(taps, functools.partial(workload.call, compiled, case))
            if trace:
                yield trace
                break


def between(low: Case, high: Case, choose: Choice = _choose_ragged) -> Case | None:
    """Return a case of sizes in between, with fewer elements than the high one, or else None.

    The low case may be longer on some axes, as many short sequences are beside a few long ones.
    """
    small, large = low.tensors(), high.tensors()
    if small.keys() != large.keys() or not all(_is_alike(small[n], t) for n, t in large.items()):
        return None
    partners = {id(tensor): small[name] for name, tensor in large.items()}
    crosses = any(any(map(operator.gt, small[n].shape, t.shape)) for n, t in large.items())

    @functools.cache
    def resize(tensor: Tensor) -> Tensor:
        partner = partners[id(tensor)]
        pairs = zip(partner.shape, tensor.shape, strict=True)
        shape = [choose(a, b) if a != b else b for a, b in pairs]
        part = tensor.detach()[tuple(map(slice, shape))].clone()
        if list(part.shape) != shape:
            part = _stretch(part, shape)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            # Indices may point past an axis that is shorter here, which on a GPU ends the process.
            stretched = _stretch(partner, shape)
            part.copy_(torch.minimum(stretched, part) if crosses else stretched)
        return part.requires_grad_(tensor.requires_grad)

    case = high.map(resize)
    return case if _count_elements(case) < _count_elements(high) else None


def _is_alike(small: Tensor, large: Tensor) -> bool:
    pairs = zip(small.shape, large.shape, strict=False)
    return small.ndim == large.ndim and all(a == b or min(a, b) > 0 for a, b in pairs)


def _stretch(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize a tensor by repeating or skipping neighbors, so that offsets stay in order."""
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
    tops = Counter(window for top in smaller for window in top.windows)
    return [
        replace(top, region=replace(top.region, smaller=tuple(smaller[top])))
        for top in found
        if top in smaller and not (_is_fused(top.region) and any(tops[w] > 1 for w in top.windows))
    ]


def _is_fused(region: Region) -> bool:
    """Return whether launches join a library call. Only a whole range may be replaced so.

    The runtime redirects a wrapper's lines once for all sizes, so a longer window for one case
    would hide a shorter one for another.
    """
    return bool(region.library and region.baseline.steps)


def _stands_for(top: Found, other: Found) -> bool:
    is_within = all(map(operator.le, other.region.sizes, top.region.sizes))
    if not (is_within and other.windows <= top.windows):
        return False
    large, small = top.region.library, other.region.library
    if not (large and small):
        return True
    is_smaller = top.first.window.has_batch and MIN_BATCH <= small.batch < large.batch
    batched = large.find_batched(small)
    follow_batch = all(large.views[at].shape[0] == large.batch for at in batched)
    return is_smaller and follow_batch and large.with_batch(small.batch, batched) == small

"""Sizes between a target's cases, at which a replacement for a range of sizes is checked too."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.plan import Region
from kernelopt.engine.worker import device
from kernelopt.engine.worker.inductor import Taps
from kernelopt.engine.worker.trace import Found, Trace
from kernelopt.engine.worker.workload import Case, Workload

MOST_PROBES = 3

Choice = Callable[[int, int], int]


def _ragged(low: int, high: int) -> int:
    return min(high, (low + high) // 2 | 1)


def _round(low: int, high: int) -> int:
    """For a model whose sizes must be multiples of something."""
    unit = math.gcd(low, high) or 1
    return low + (high - low + unit) // (2 * unit) * unit


def probes(workload: Workload, compiled: Callable[..., Any], taps: Taps) -> Iterator[Trace]:
    """Of the same compiled code, on inputs between each two neighbouring cases."""
    cases = sorted(
        workload.cases, key=lambda case: -sum(map(Tensor.numel, case.tensors().values()))
    )
    for high, low in itertools.islice(itertools.pairwise(cases), MOST_PROBES):
        for choose in (_ragged, _round):
            if not (case := _between(low, high, choose)):
                break
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    trace = Trace(taps, functools.partial(workload.call, compiled, case))
            except (RuntimeError, AssertionError, ValueError):  # the model refuses such a size
                if not device.is_usable():
                    raise
                continue
            yield trace
            break


def _between(low: Case, high: Case, choose: Choice) -> Case | None:
    """The larger case, cut down."""
    small, large = low.tensors(), high.tensors()
    if small.keys() != large.keys() or any(small[n].ndim != t.ndim for n, t in large.items()):
        return None
    shapes = {id(tensor): small[name].shape for name, tensor in large.items()}

    @functools.cache
    def cut(tensor: Tensor) -> Tensor:
        pairs = zip(shapes[id(tensor)], tensor.shape, strict=True)
        part = tensor.detach()[tuple(slice(choose(a, b) if a < b else b) for a, b in pairs)]
        return part.clone().requires_grad_(tensor.requires_grad)

    return high.map(cut)


def gathered(found: Sequence[Found], probed: Sequence[Found]) -> list[Found]:
    """Each region stands for those that the same lines of a wrapper launch at smaller sizes."""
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

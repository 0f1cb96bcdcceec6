"""Reads the copies before a library call as views, and the work after it as an epilogue."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.values import (
    COMBINE,
    TO_FLOAT,
    TRUE,
    Gather,
    Load,
    Stage,
    Store,
    Unsupported,
    Value,
    op,
)
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.activations import with_cheaper_math
from kernelopt.engine.codegen.passes.fuse import fuse
from kernelopt.engine.core.plan import Library, Region, Step, View

LARGEST_WINDOW = 16
MOST_RECOMPUTED = 1.25  # where pooling windows overlap


@dataclass(frozen=True)
class Epilogue:
    """What is stored for each point of a grid over the call's result.

    At a point, the stage loads the result at `step * axis + tap` on every axis, for each tap.
    """

    stage: Stage
    axes: tuple[Axis, ...]
    steps: tuple[int, ...]
    taps: dict[Value, tuple[int, ...]]

    @property
    def pools(self) -> bool:
        return len(self.taps) > 1 or set(self.steps) != {1}

    @property
    def stores_channels_last(self) -> bool:
        return abs(self.stage.stores[0].index.stride(self.axes[1])) == 1


@dataclass(frozen=True)
class Surroundings:
    region: Region
    call: Library  # with the sources of any copies as its operands
    epilogue: Epilogue

    @property
    def uses_whole_result(self) -> bool:
        return tuple(axis.extent for axis in self.epilogue.axes) == self.call.result.shape

    def is_like(self, other: "Surroundings") -> bool:
        """Whether the same tiles suit both, which are around one call."""
        here, there = self.epilogue, other.epilogue
        has_phases = self.call.keywords.get("transposed")  # which pair up in only one layout
        if has_phases and here.stores_channels_last != there.stores_channels_last:
            return False
        reads_alike = self.call.operands[0].stride == other.call.operands[0].stride
        return reads_alike and here.axes == there.axes

    @property
    def described(self) -> str:
        text = ", without the copies before it" if self.call.position else ""
        if self.call.position < len(self.region.baseline.steps):
            work = "the pooling" if self.epilogue.pools else "the pointwise work"
            text += f", with {work} after it"
        return text


def read(region: Region) -> Surroundings:
    """Raises `Unsupported`."""
    call = fold_prologue(region)
    return Surroundings(region, call, _epilogue(region, call))


def fused(region: Region, steps: Sequence[Step]) -> Stage:
    return fuse(replace(region, baseline=replace(region.baseline, steps=tuple(steps))))


def dense(axes: Sequence[Axis], strides: Sequence[int]) -> Index:
    return sum((axis.index * stride for axis, stride in zip(axes, strides, strict=True)), Index())


def axes_of(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis(f"dim{at}", size) for at, size in enumerate(shape))


def fold_prologue(region: Region) -> Library:
    call = region.library
    assert call
    later = region.baseline.steps[call.position :]
    needed_later = [region.get_buffer(a.value) for s in later for a in s.arguments if a.is_pointer]
    for step in region.baseline.steps[: call.position]:
        # `fuse` keeps only what a region puts out, and a copy is a temporary.
        buffers = tuple(replace(buffer, is_output=True) for buffer in region.buffers)
        copy = fused(replace(region, buffers=buffers), [step])
        call = replace(call, operands=_through(region, call, copy))
        if any(region.get_buffer(copy.stores[0].pointer) is buffer for buffer in needed_later):
            raise Unsupported("a later launch reads a copy too")
    for view in call.operands:
        if region.get_buffer(view.buffer).is_written:
            raise Unsupported("an operand would change while it is still being read")
    if 0 in call.result.shape or any(0 in view.shape for view in call.operands):
        raise Unsupported("it is empty")
    return call


def _through(region: Region, call: Library, copy: Stage) -> tuple[View, ...]:
    """The call's operands, with a view of the copy's source in the place of what it makes."""
    store, load = copy.stores[0], next(iter(copy.loads), None)
    if len(copy.stores) > 1 or not load or store.value not in (load, op(TO_FLOAT, load)):
        raise Unsupported("a launch before the call is no copy")
    if load.mask is not TRUE or isinstance(load, Gather):
        raise Unsupported("a launch before the call pads or gathers")
    steps = region.baseline.steps
    is_aligned = any(a.value == load.pointer and a.divisible for s in steps for a in s.arguments)

    def source(view: View) -> View:
        axes = axes_of(view.shape)
        index = load.index.substituted(_solved(store.index, axes, view.stride))
        strides = tuple(index.stride(axis) for axis in axes)
        is_view = index == dense(axes, strides) and min(strides) >= 0
        if not is_view or region.get_buffer(load.pointer).dtype != view.dtype:
            raise Unsupported("a copy's source is no view of the same type")
        return View(load.pointer, view.dtype, view.shape, strides, is_aligned)

    return tuple(source(view) if view.buffer == store.pointer else view for view in call.operands)


def _solved(index: Index, axes: Sequence[Axis], strides: Sequence[int]) -> dict[Axis, Index]:
    """The index's own axes in terms of the given ones, if both walk the same places."""
    wanted = rest = dense(axes, strides)
    solved: dict[Axis, Index] = {}
    for atom, stride in reversed(index.terms if index.is_one_to_one else ()):
        [axis] = atom.axes
        solved[axis], rest = rest // stride, rest % stride
    is_within = all(value.highest < axis.extent for axis, value in solved.items())
    if not is_within or extent(solved) != extent(axes) or index.substituted(solved) != wanted:
        raise Unsupported("a launch does not walk the call's tensor element by element")
    return solved


def stored_as_it_is(result: View) -> Epilogue:
    axes = axes_of(result.shape)
    load = Load(result.buffer, dense(axes, result.stride), TRUE, "0.0")
    stage = Stage((Store(result.buffer, load.index, load),))
    return Epilogue(stage, axes, (1,) * len(axes), {load: (0,) * len(axes)})


def contiguous(buffer: str, like: View, shape: tuple[int, ...]) -> View:
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return View(buffer, like.dtype, shape, strides, is_aligned=True)


def _epilogue(region: Region, call: Library) -> Epilogue:
    result, steps = call.result, region.baseline.steps[call.position :]
    if not steps:
        return stored_as_it_is(result)
    stage = _pointwise(region, fused(region, steps))
    loads = _window_of(region, stage, result)
    walk = Index(loads[0].index.terms)
    taps = [_place(load.index.constant, result) for load in loads]
    pitch = tuple(_pitch(walk, *dim) for dim in zip(result.shape, result.stride, strict=True))
    reach = [max(column) for column in zip(*taps, strict=True)]
    dims = zip(result.shape, reach, pitch, strict=True)
    axes = axes_of([(size - 1 - farthest) // step + 1 for size, farthest, step in dims])
    if len(taps) * extent(axes) > MOST_RECOMPUTED * math.prod(result.shape):
        raise Unsupported("its windows overlap")
    if any(store.index.axes != walk.axes for store in stage.stores):
        raise Unsupported("it does not store one value for each that it loads")
    strides = [by * stride for by, stride in zip(pitch, result.stride, strict=True)]
    stage = stage.substituted(_solved(walk, axes, strides))
    loads = [load for load in stage.loads if load.pointer == result.buffer]
    found = Epilogue(stage, axes, pitch, {x: _place(x.index.constant, result) for x in loads})
    return _keeping_result(region, result, found)


def _pointwise(region: Region, stage: Stage) -> Stage:
    windows = [r for r in stage.reductions if r.kind in COMBINE]
    stage = rewrites.unrolled(stage, [r for r in windows if extent(r.over) <= LARGEST_WINDOW])
    if stage.reductions or stage.scans:
        raise Unsupported("a reduction follows the call")
    has_doubles = any(buffer.dtype == "float64" for buffer in region.buffers)
    stored = {buffer.dtype for buffer in region.buffers if buffer.is_output}
    return stage if has_doubles else with_cheaper_math(stage, stored)


def loads_from(region: Region, stage: Stage, view: View) -> list[Load]:
    """Through any pointer into the view's buffer."""
    buffer = region.get_buffer(view.buffer)
    return [load for load in stage.loads if region.get_buffer(load.pointer) is buffer]


def _window_of(region: Region, stage: Stage, result: View) -> list[Load]:
    """The loads of the result, which may differ only by a constant offset."""
    loads = loads_from(region, stage, result)

    def is_tap(load: Load) -> bool:
        is_plain = load.mask is TRUE and not isinstance(load, Gather)
        is_in_step = load.index.terms == loads[0].index.terms
        return is_plain and is_in_step and load.pointer == result.buffer

    if not 0 < len(loads) <= LARGEST_WINDOW or not all(map(is_tap, loads)):
        raise Unsupported("the result is not read in one plain window")
    for store, load in itertools.product(stage.stores, set(stage.loads) - set(loads)):
        is_elsewhere = load.index != store.index or isinstance(load, Gather)
        if load.pointer == store.pointer and is_elsewhere:
            raise Unsupported("it would overwrite what is still to be read")
    return loads


def _place(offset: int, view: View) -> tuple[int, ...]:
    """The coordinates of the element at that offset."""
    dims = zip(view.shape, view.stride, strict=True)
    place = tuple(offset // stride % size if stride else 0 for size, stride in dims)
    if sum(at * stride for at, stride in zip(place, view.stride, strict=True)) != offset:
        raise Unsupported("it reads beside the result")
    return place


def _pitch(walk: Index, size: int, stride: int) -> int:
    """How far along a dimension the walk's least step on it goes."""
    steps = [by // stride for _, by in walk.terms if stride <= by < stride * size]
    spans = any(by < stride < by * (atom.highest + 1) for atom, by in walk.terms)
    return 1 if spans else min(steps, default=1)


def _keeping_result(region: Region, result: View, epilogue: Epilogue) -> Epilogue:
    """Later code may need the result itself, as a backward pass does."""
    stores = epilogue.stage.stores
    if not region.get_buffer(result.buffer).is_output:
        return epilogue
    if epilogue.pools or extent(epilogue.axes) != math.prod(result.shape):
        raise Unsupported("the whole result is needed too")
    if any(store.pointer == result.buffer for store in stores):
        return epilogue
    [load] = epilogue.taps
    kept = Store(result.buffer, dense(epilogue.axes, result.stride), load)
    return replace(epilogue, stage=Stage((*stores, kept)))

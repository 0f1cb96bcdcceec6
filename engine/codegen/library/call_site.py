"""Reads the copies before a library call as a prologue, and the work after it as an epilogue."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelopt.engine.codegen.ir import Stage, Store, Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index, apply_strides, extent
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Value, to_fp32
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.activations import use_fast_math
from kernelopt.engine.codegen.passes.dynamic_sizes import BATCH_AXIS, find_batch, pin_sizes
from kernelopt.engine.codegen.passes.fuse import fuse
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, Region, Step, View

MAX_WINDOW = 16
MAX_RECOMPUTED = 1.25  # where pooling windows overlap


@dataclass(frozen=True)
class Epilogue:
    """An epilogue is what is stored for each point of a grid over the call's result.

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
class CallSite:
    """A call site is a library call with its prologue folded in, and its epilogue."""

    region: Region
    call: Library  # with the sources of any copies as its operands
    epilogue: Epilogue

    @property
    def uses_whole_result(self) -> bool:
        return tuple(axis.extent for axis in self.epilogue.axes) == self.call.result.shape

    def is_like(self, other: "CallSite") -> bool:
        """Return whether the same tiles suit both sites, which are around one call."""
        here, there = self.epilogue, other.epilogue
        has_phases = self.call.keywords.get("transposed")  # which pair up in only one layout
        if has_phases and here.stores_channels_last != there.stores_channels_last:
            return False
        reads_alike = self.call.operands[0].stride == other.call.operands[0].stride
        return reads_alike and here.axes == there.axes

    @property
    def parameters(self) -> dict[str, Any]:
        """Return what a recipe records of the call and of the launches that are fused with it."""
        has_epilogue = self.call.position < len(self.region.baseline.steps)
        epilogue = "pooling" if self.epilogue.pools else "pointwise"
        return {
            "call": library_calls.get_name(self.call),
            "prologue": "copies" if self.call.position else None,
            "epilogue": epilogue if has_epilogue else None,
        }


def read_call_site(region: Region) -> CallSite:
    """Return the region's call site, or raise `Unsupported` if its launches cannot be fused."""
    call = fold_prologue(region)
    return CallSite(region, call, _read_epilogue(region, call))


def fuse_steps(region: Region, steps: Sequence[Step]) -> Stage:
    """Return the steps as one stage, at the region's own sizes."""
    baseline = replace(region.baseline, steps=tuple(steps))
    return fuse(pin_sizes(replace(region, baseline=baseline, smaller=())))


def make_axes(shape: Sequence[int], *, has_batch: bool = False) -> tuple[Axis, ...]:
    """Return an axis for each dimension. With a batch, each launch says where the first ends."""
    first, *others = (Axis(f"dim{at}", size) for at, size in enumerate(shape))
    return (replace(first, name=BATCH_AXIS) if has_batch else first, *others)


def fold_prologue(region: Region) -> Library:
    """Return the call with views of the copies' sources in the place of the copies."""
    call = region.library
    assert call
    later = region.baseline.steps[call.position :]
    needed_later = [region.get_buffer(a.value) for s in later for a in s.arguments if a.is_pointer]
    for step in region.baseline.steps[: call.position]:
        # `fuse` keeps only what a region puts out, and a copy is a temporary.
        buffers = tuple(replace(buffer, is_output=True) for buffer in region.buffers)
        copy = fuse_steps(replace(region, buffers=buffers), [step])
        call = replace(call, operands=_view_through_copy(region, call, copy))
        target = region.get_buffer(copy.stores[0].pointer)
        require(all(target is not each for each in needed_later), "a later launch reads a copy too")
    is_written = any(region.get_buffer(view.buffer).is_written for view in call.operands)
    require(not is_written, "an operand would change while it is still being read")
    require(all(0 not in view.shape for view in (call.result, *call.operands)), "it is empty")
    return call


def _view_through_copy(region: Region, call: Library, copy: Stage) -> tuple[View, ...]:
    """Return the call's operands, with a view of the copy's source in the place of its output."""
    store, load = copy.stores[0], next(iter(copy.loads), None)
    if len(copy.stores) > 1 or not load or store.value not in (load, to_fp32(load)):
        raise Unsupported("a launch before the call is no copy")
    require(load.is_plain, "a launch before the call pads or gathers")
    steps, dtype = region.baseline.steps, region.get_buffer(load.pointer).dtype
    is_aligned = any(a.value == load.pointer and a.divisible for s in steps for a in s.arguments)

    def view_source(view: View) -> View:
        axes = make_axes(view.shape)
        index = load.index.substitute(_solve(store.index, axes, view.stride))
        strides = tuple(index.stride(axis) for axis in axes)
        is_view = index == apply_strides(axes, strides) and min(strides) >= 0
        require(is_view and dtype == view.dtype, "a copy's source is no view of the same type")
        return View(load.pointer, view.dtype, view.shape, strides, is_aligned)

    return tuple(view_source(v) if v.buffer == store.pointer else v for v in call.operands)


def _solve(index: Index, axes: Sequence[Axis], strides: Sequence[int]) -> dict[Axis, Index]:
    """Return the index's own axes in terms of the given ones, if both walk the same places."""
    wanted = apply_strides(axes, strides)
    solved = index.solve(wanted) if index.is_one_to_one else {}
    is_within = all(value.highest < axis.extent for axis, value in solved.items())
    if not is_within or extent(solved) != extent(axes) or index.substitute(solved) != wanted:
        raise Unsupported("a launch does not walk the call's tensor element by element")
    return solved


def make_plain_epilogue(result: View, *, has_batch: bool) -> Epilogue:
    axes = make_axes(result.shape, has_batch=has_batch)
    load = Load(result.buffer, apply_strides(axes, result.stride), TRUE, "0.0")
    stage = Stage((Store(result.buffer, load.index, load),))
    return Epilogue(stage, axes, (1,) * len(axes), {load: (0,) * len(axes)})


def _read_epilogue(region: Region, call: Library) -> Epilogue:
    result, steps = call.result, region.baseline.steps[call.position :]
    has_batch = bool(find_batch(region))
    if not steps:
        return make_plain_epilogue(result, has_batch=has_batch)
    stage = fuse_steps(region, steps)
    stage = rewrites.unroll(stage, rewrites.find_unrollable(stage.reductions, MAX_WINDOW))
    require(stage.is_pointwise, "a reduction follows the call")
    stage = use_fast_math(stage, region.buffers)
    loads = _find_window(region, stage, result)
    walk = Index(loads[0].index.terms)
    taps = [_locate(load.index.constant, result) for load in loads]
    pitch = tuple(_find_pitch(walk, *dim) for dim in zip(result.shape, result.stride, strict=True))
    reach = [max(column) for column in zip(*taps, strict=True)]
    dims = zip(result.shape, reach, pitch, strict=True)
    shape = [(size - 1 - farthest) // step + 1 for size, farthest, step in dims]
    axes = make_axes(shape, has_batch=has_batch)
    computed = len(taps) * extent(axes)
    require(computed <= MAX_RECOMPUTED * math.prod(result.shape), "its windows overlap")
    if any(store.index.axes != walk.axes for store in stage.stores):
        raise Unsupported("it does not store one value for each that it loads")
    strides = [by * stride for by, stride in zip(pitch, result.stride, strict=True)]
    stage = stage.substitute(_solve(walk, axes, strides))
    loads = [load for load in stage.loads if load.pointer == result.buffer]
    found = Epilogue(stage, axes, pitch, {x: _locate(x.index.constant, result) for x in loads})
    return _keep_result(region, result, found)


def find_loads(region: Region, stage: Stage, view: View) -> list[Load]:
    """Return the stage's loads through any pointer into the view's buffer."""
    buffer = region.get_buffer(view.buffer)
    return [load for load in stage.loads if region.get_buffer(load.pointer) is buffer]


def _find_window(region: Region, stage: Stage, result: View) -> list[Load]:
    """Return the loads of the result, which may differ only by a constant offset."""
    loads = find_loads(region, stage, result)
    is_tap = (x.is_plain and x.pointer == result.buffer for x in loads)
    is_window = all(is_tap) and len({load.index.terms for load in loads}) == 1
    require(is_window and len(loads) <= MAX_WINDOW, "the result is not read in one plain window")
    for store, load in itertools.product(stage.stores, set(stage.loads) - set(loads)):
        is_in_step = load.index == store.index and not isinstance(load, Gather)
        require(load.pointer != store.pointer or is_in_step, "it would overwrite an unread input")
    return loads


def _locate(offset: int, view: View) -> tuple[int, ...]:
    """Return the coordinates of the element at that offset."""
    dims = zip(view.shape, view.stride, strict=True)
    place = tuple(offset // stride % size if stride else 0 for size, stride in dims)
    if sum(at * stride for at, stride in zip(place, view.stride, strict=True)) != offset:
        raise Unsupported("it reads beside the result")
    return place


def _find_pitch(walk: Index, size: int, stride: int) -> int:
    """Return the smallest step that the index takes along a dimension."""
    steps = [by // stride for _, by in walk.terms if stride <= by < stride * size]
    spans = any(by < stride < by * (atom.highest + 1) for atom, by in walk.terms)
    return 1 if spans else min(steps, default=1)


def _keep_result(region: Region, result: View, epilogue: Epilogue) -> Epilogue:
    """Store the call's own result too if later code needs it, as a backward pass does."""
    stores = epilogue.stage.stores
    if not region.get_buffer(result.buffer).is_output:
        return epilogue
    if epilogue.pools or extent(epilogue.axes) != math.prod(result.shape):
        raise Unsupported("the whole result is needed too")
    if any(store.pointer == result.buffer for store in stores):
        return epilogue
    [load] = epilogue.taps
    kept = Store(result.buffer, apply_strides(epilogue.axes, result.stride), load)
    return replace(epilogue, stage=Stage((*stores, kept)))

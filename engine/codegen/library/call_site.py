"""Reads the copies before a library call as a prologue, and the work after it as an epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import apply_strides
from kernelopt.engine.codegen.ir.values import to_fp32
from kernelopt.engine.codegen.library.epilogue import (
    Epilogue,
    make_axes,
    make_plain_epilogue,
    read_epilogue,
    solve,
)
from kernelopt.engine.codegen.passes.dynamic_sizes import find_batch, pin_sizes
from kernelopt.engine.codegen.passes.fuse import fuse
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, Region, Step, View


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
        return reads_alike and here.axes == there.axes and here.kind == there.kind

    @property
    def parameters(self) -> dict[str, Any]:
        """Return what a recipe records of the call and of the launches that are fused with it."""
        has_epilogue = self.call.position < len(self.region.baseline.steps)
        return {
            "call": library_calls.get_name(self.call),
            "prologue": "copies" if self.call.position else None,
            "epilogue": self.epilogue.kind if has_epilogue else None,
        }


def read_call_site(region: Region) -> CallSite:
    """Return the region's call site, or raise `Unsupported` if its launches cannot be fused."""
    call = fold_prologue(region)
    if steps := region.baseline.steps[call.position :]:
        return CallSite(region, call, read_epilogue(region, call, fuse_steps(region, steps)))
    plain = make_plain_epilogue(call.result, has_batch=bool(find_batch(region)))
    return CallSite(region, call, plain)


def fuse_steps(region: Region, steps: Sequence[Step]) -> Stage:
    """Return the steps as one stage, at the region's own sizes."""
    baseline = replace(region.baseline, steps=tuple(steps))
    return fuse(pin_sizes(replace(region, baseline=baseline, smaller=())))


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
        index = load.index.substitute(solve(store.index, axes, view.stride))
        strides = tuple(index.stride(axis) for axis in axes)
        is_view = index == apply_strides(axes, strides) and min(strides) >= 0
        require(is_view and dtype == view.dtype, "a copy's source is no view of the same type")
        return View(load.pointer, view.dtype, view.shape, strides, is_aligned)

    return tuple(view_source(v) if v.buffer == store.pointer else v for v in call.operands)

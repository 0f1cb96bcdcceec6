"""Lays out the operands of a GEMM over patches, at every call, since either may have changed."""

import math
from collections.abc import Sequence

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir.index import Axis, cdiv, extent, flatten
from kernelopt.engine.codegen.library.batch import Count
from kernelopt.engine.codegen.library.packing import COPIED_PER_PROGRAM, find_weight_strides
from kernelopt.engine.codegen.library.patches import Patching
from kernelopt.engine.codegen.library.template_calls import launch_template
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.core.plan import Library, View

SCANNING_PROGRAMS = 512  # enough to use all of the memory's bandwidth
SCANNED_PER_TURN = 4096


def describe_source(source: View, patching: Patching) -> tuple[object, ...]:
    """Return the templates' constant `SOURCE`."""
    lengths, strides, firsts = zip(
        *((it.spatial.length, it.spatial.memory_stride, it.window.start) for it in patching.axes),
        strict=True,
    )
    return patching.inputs, source.stride[1], lengths, strides, source.stride[0], firsts


def expand_weights(
    builder: PlanBuilder,
    call: Library,
    patching: Patching,
    rows: Sequence[Axis],
    channel: Axis,
    part: int,
    *,
    in_tf32: bool,
) -> str:
    """Add a launch that makes the weights a matrix, and return it. `rows` end with the group."""
    count, axes = extent(rows), [*(axis.within for axis in patching.axes), channel, rows[-1]]
    expanded = builder.add_scratch("float32", count * part)
    by_group, by_output, by_input, *by_taps = find_weight_strides(call)
    sizes = {
        "ROWS": count,
        "PART": part,
        "SIZES": tuple(axis.extent for axis in axes),
        "PITCHES": tuple(flatten(rows).stride(axis) or count for axis in axes),
        "STRIDES": (*by_taps, by_output, by_group, by_input),
        "WINDOW": tuple(len(axis.window) for axis in patching.axes),
        "LINE": (patching.line, patching.channels, patching.inputs),
        "TAPS": tuple(
            (*a.tap_formula, a.spatial.dilation, a.spatial.kernel) for a in patching.axes
        ),
        "IN_TF32": in_tf32,
    }
    buffers = {"weights": call.operands[1].buffer, "expanded": expanded}
    blocks, grid = {"ROW_BLOCK": 4, "DEPTH_BLOCK": 128}, (cdiv(count, 4), cdiv(part, 128))
    launch_template(builder, "expand_weights", buffers, sizes, blocks, grid, warps=4)
    return expanded


def split_weights(builder: PlanBuilder, expanded: str, rows: int, part: int) -> tuple[str, str]:
    """Add a launch that splits the weights' matrix, and return its halves and its notes."""
    halves = builder.add_scratch("float16", rows * 2 * part)
    notes = builder.add_scratch("float32", rows * 2)
    sizes = {"ROWS": rows, "DEPTH": part, "PARTS": 1, "PART": part, "HEADS": 1}
    buffers = {"source": expanded, "halves": halves, "notes": notes}
    blocks = {"ROW_BLOCK": 1, "DEPTH_BLOCK": choose_block(part, 16, 1024)}
    strides = {"STRIDES": (0, 0, part, 1)}
    launch_template(builder, "split_rows", buffers, sizes | strides, blocks, [rows], warps=4)
    return halves, notes


def pad_in_tf32(builder: PlanBuilder, call: Library, patching: Patching, images: Count) -> str:
    """Add a launch that makes the input's padded copy, and return that."""
    copy = builder.add_scratch("float32", images * call.keywords["groups"] * patching.volume)
    _launch_copy(builder, "pad_in_tf32", call, patching, images, {"copy": copy}, {})
    return copy


def pad_in_halves(
    builder: PlanBuilder, call: Library, patching: Patching, images: Count
) -> tuple[str, str]:
    """Add the launches that scale and split each image, and return the copy and its notes."""
    extremes, parts = _find_extremes(builder, call.operands[0], images)
    copy = builder.add_scratch("float16", images * call.keywords["groups"] * 2 * patching.volume)
    notes = builder.add_scratch("float32", images * 2)
    buffers = {"copy": copy, "extremes": extremes, "notes": notes}
    _launch_copy(builder, "pad_in_halves", call, patching, images, buffers, {"PARTS": parts})
    return copy, notes


def _launch_copy(
    builder: PlanBuilder,
    template: str,
    call: Library,
    patching: Patching,
    images: Count,
    buffers: dict[str, str],
    constants: dict[str, int],
) -> None:
    source, groups, pixels = call.operands[0], call.keywords["groups"], math.prod(patching.lengths)
    across = choose_block(patching.channels, 1, 64)
    along = choose_block(pixels, 1, min(512, COPIED_PER_PROGRAM // across))
    sizes = {
        "SOURCE": describe_source(source, patching),
        "COPY": (groups, patching.lengths, patching.channels),
        "VOLUME": patching.volume,
        **constants,
    }
    blocks = {"PIXEL_BLOCK": along, "CHANNEL_BLOCK": across}
    grid = [images * groups * cdiv(pixels, along) * cdiv(patching.channels, across)]
    buffers = {"source": source.buffer, **buffers}
    launch_template(builder, template, buffers, sizes, blocks, grid, warps=8)


def _find_extremes(builder: PlanBuilder, source: View, images: Count) -> tuple[str, int]:
    """Add a launch that scans each image in parts, and return its results and the parts' number."""
    shape, strides = _merge_axes(source.shape[1:], source.stride[1:])
    count = math.prod(shape)
    wanted = min(cdiv(SCANNING_PROGRAMS, source.shape[0]), cdiv(count, SCANNED_PER_TURN))
    parts = choose_block(wanted, 1, SCANNING_PROGRAMS)
    extremes = builder.add_scratch("float32", images * 2 * parts)
    sizes = {"IMAGE_STRIDE": source.stride[0], "COUNT": count, "SHAPE": shape, "STRIDES": strides}
    sizes |= {"RANK": len(shape), "PARTS": parts}
    buffers, blocks = {"source": source.buffer, "extremes": extremes}, {"BLOCK": SCANNED_PER_TURN}
    launch_template(builder, "find_extremes", buffers, sizes, blocks, [images * parts], warps=8)
    return extremes, parts


def _merge_axes(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and strides of the same elements in the fewest axes, fastest first."""
    sizes, steps = [1], [1]
    for step, size in sorted(zip(strides, shape, strict=True)):
        if step == sizes[-1] * steps[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes, steps = [*sizes, size], [*steps, step]
    return tuple(sizes), tuple(steps)

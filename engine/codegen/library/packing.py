"""Lays a convolution's operands out for its tiles, at every call, since either may have changed."""

import math
from dataclasses import replace
from typing import NamedTuple

from kernelopt.engine.codegen.emit.vectors import VECTOR_BYTES
from kernelopt.engine.codegen.library.assembly import Assembly, block_for, cdiv
from kernelopt.engine.codegen.library.call_site import contiguous
from kernelopt.engine.codegen.library.spatial_axes import Span, on_three_axes
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, View, itemsize

COPIED_PER_PROGRAM = 4096


class Packing(NamedTuple):
    """What shares one dot."""

    fold: int  # neighbouring taps
    chunk: int  # inputs
    depth: int  # at least their product


ONE_BY_ONE = Packing(1, 1, 1)


def tightest(inputs: int, last: Span, deepest: int, *, in_vectors: bool) -> Packing:
    """The one with the least padding. A vector of channels must not straddle two taps."""
    depths = [depth for depth in (128, 64, 32, 16) if depth <= max(16, deepest)]
    folds = (1, last.kernel) if last.phase.extent == 1 else (1,)

    def chunk(room: int) -> int:
        return min(inputs, 1 << room.bit_length() - 1 if in_vectors else room)

    def padded_depth(packing: Packing) -> int:
        return last.kernel // packing.fold * cdiv(inputs, packing.chunk) * packing.depth

    options = [Packing(f, chunk(d // f), d) for f in folds for d in depths if f <= d]
    return min(options, key=padded_depth)


def pack_weights(
    assembly: Assembly, call: Library, packing: Packing, *, in_tf32: bool = False
) -> str:
    """Gives their scratch buffer."""
    weight, groups = call.operands[1], call.keywords["groups"]
    inputs, outputs = library_calls.count_group_channels(call)
    first, second, *taps = weight.stride
    is_transposed = call.keywords["transposed"]
    strides = (first * inputs, second, first) if is_transposed else (first * outputs, first, second)
    if outputs == 1:  # as one group, so that a tap's weights lie side by side
        groups, outputs, strides = 1, groups, (0, strides[0], strides[2])
    (fold, chunk, depth), kernel = packing, on_three_axes(weight.shape[2:], 1)
    blocks = groups * math.prod(kernel) // fold * cdiv(inputs, chunk)
    packed = assembly.scratch(weight.dtype, blocks * outputs * depth)
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "KERNEL": kernel}
    sizes |= {"STRIDES": (*strides, *on_three_axes(taps))}
    sizes |= {"FOLD": fold, "CHUNK": chunk, "DEPTH_BLOCK": depth, "IN_TF32": in_tf32}
    buffers = {"weights": weight.buffer, "packed": packed}
    grid = (blocks, cdiv(outputs, 16))
    assembly.launch_template("pack_weights", buffers, sizes, {}, grid, warps=4)
    return packed


def has_dense_planes(source: View) -> bool:
    """Whether each channel's pixels lie side by side, as `pack_input` needs."""
    return source.stride[2:] == contiguous("", source, source.shape).stride[2:]


def pack_input(assembly: Assembly, call: Library, *, in_tf32: bool) -> View:
    """Channels last, with zeros after them up to a whole vector unless there are groups."""
    source = call.operands[0]
    images, channels, *lengths = source.shape
    vector = VECTOR_BYTES // itemsize(source.dtype) if call.keywords["groups"] == 1 else 1
    padded, pixels = vector * cdiv(channels, vector), math.prod(lengths)
    packed = assembly.scratch(source.dtype, images * pixels * padded)
    sizes = {"PIXELS": pixels, "CHANNELS": channels, "PADDED": padded}
    across = block_for(padded, 1, 64)
    along = block_for(pixels, 1, COPIED_PER_PROGRAM // across)
    assembly.launch_template(
        "pack_input",
        {"source": source.buffer, "packed": packed},
        sizes | {"STRIDES": source.stride[:2], "IN_TF32": in_tf32},
        {"PIXEL_BLOCK": along, "CHANNEL_BLOCK": across},
        (images * cdiv(pixels, along) * cdiv(padded, across),),
        warps=8,
    )
    laid_out = contiguous(packed, source, (images, *lengths, padded))
    image_stride, *steps, _ = laid_out.stride
    return replace(laid_out, shape=(images, padded, *lengths), stride=(image_stride, 1, *steps))

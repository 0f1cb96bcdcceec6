"""Packs a convolution's operands for its tiles, at every call, since either may have changed."""

import math
from dataclasses import replace
from typing import NamedTuple

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.vectors import VECTOR_BYTES
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import cdiv
from kernelopt.engine.codegen.library.batch import Count
from kernelopt.engine.codegen.library.spatial_axes import SpatialAxis, pad_to_3d
from kernelopt.engine.codegen.library.template_calls import launch_template
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, View, itemsize

COPIED_PER_PROGRAM = 4096


class Packing(NamedTuple):
    """A packing says which taps and input channels share one dot."""

    fold: int  # neighboring taps
    chunk: int  # inputs
    block_k: int  # at least their product


ONE_BY_ONE = Packing(1, 1, 1)


class Weights(NamedTuple):
    """This says where a kernel finds the weights: in a buffer, with these strides."""

    buffer: str
    name: str  # of the kernel's parameter
    group: int
    tap: int
    chunk: int
    output: int


def choose_packing(
    inputs: int, last: SpatialAxis, max_k: int, *, in_vectors: bool, may_fold: bool
) -> Packing:
    """Return the packing with the least padding. A vector of channels must not span two taps."""
    sizes = [block_k for block_k in (128, 64, 32, 16) if block_k <= max(16, max_k)]
    folds = (1, last.kernel) if may_fold and last.period == 1 else (1,)

    def fit_chunk(room: int) -> int:
        return min(inputs, 1 << room.bit_length() - 1 if in_vectors else room)

    def count_padded_k(packing: Packing) -> int:
        return last.kernel // packing.fold * cdiv(inputs, packing.chunk) * packing.block_k

    options = [Packing(f, fit_chunk(d // f), d) for f in folds for d in sizes if f <= d]
    return min(options, key=count_padded_k)


def find_weight_strides(call: Library) -> tuple[int, ...]:
    """Return the weights' strides by group, by output, by input, and by tap on three axes."""
    inputs, outputs = library_calls.count_group_channels(call)
    first, second, *taps = call.operands[1].stride
    is_transposed = call.keywords["transposed"]
    strides = (first * inputs, second, first) if is_transposed else (first * outputs, first, second)
    return (*strides, *pad_to_3d(taps))


def prepare_weights(
    builder: PlanBuilder, call: Library, packing: Packing, *, in_tf32: bool, unpacked: bool
) -> Weights:
    """Return the weights for a kernel. Unless it reads them `unpacked`, that takes a launch."""
    if unpacked:
        return _locate_weights(call, packing)
    return _pack_weights(builder, call, packing, in_tf32=in_tf32)


def _locate_weights(call: Library, packing: Packing) -> Weights:
    """Return the model's own weights, for a kernel that spares the launch which packs them."""
    weight, (group, output, step, *strides) = call.operands[1], find_weight_strides(call)
    kernel = pad_to_3d(weight.shape[2:], 1)
    taps = [(it, math.prod(kernel[at + 1 :])) for at, it in enumerate(strides) if kernel[at] > 1]
    tap = taps[-1][0] if taps else 0
    require(all(stride == tap * inner for stride, inner in taps), "its taps are unevenly spaced")
    require(packing.block_k == 1 or step == 1, "a dot could not read its weights in vectors")
    return Weights(weight.buffer, "weights", group, tap, packing.chunk * step, output)


def _pack_weights(
    builder: PlanBuilder, call: Library, packing: Packing, *, in_tf32: bool
) -> Weights:
    """Add a launch that packs the weights in a scratch buffer."""
    weight, groups = call.operands[1], call.keywords["groups"]
    inputs, outputs = library_calls.count_group_channels(call)
    strides = find_weight_strides(call)
    if is_merged := outputs == 1:  # as one group, so that a tap's weights lie side by side
        groups, outputs, strides = 1, groups, (0, strides[0], *strides[2:])
    (fold, chunk, block_k), kernel = packing, pad_to_3d(weight.shape[2:], 1)
    blocks = groups * math.prod(kernel) // fold * cdiv(inputs, chunk)
    packed = builder.add_scratch(weight.dtype, blocks * outputs * block_k)
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "KERNEL": kernel, "STRIDES": strides}
    sizes |= {"FOLD": fold, "CHUNK": chunk, "DEPTH_BLOCK": block_k, "IN_TF32": in_tf32}
    buffers = {"weights": weight.buffer, "packed": packed}
    grid = (blocks, cdiv(outputs, 16))
    launch_template(builder, "pack_weights", buffers, sizes, {}, grid, warps=4)
    block = outputs * block_k
    group = block_k if is_merged else blocks // groups * block
    return Weights(packed, "packed", group, cdiv(inputs, chunk) * block, block, block_k)


def has_dense_planes(source: View) -> bool:
    """Return whether each channel's pixels lie side by side, as `pack_input` needs."""
    return source.stride[2:] == View.make_contiguous("", source.dtype, source.shape).stride[2:]


def pack_input(builder: PlanBuilder, call: Library, images: Count, *, in_tf32: bool) -> View:
    """Add a launch that copies the input to channels-last, padded to a vector unless grouped."""
    source = call.operands[0]
    max_images, channels, *lengths = source.shape
    vector = VECTOR_BYTES // itemsize(source.dtype) if call.keywords["groups"] == 1 else 1
    padded, pixels = vector * cdiv(channels, vector), math.prod(lengths)
    packed = builder.add_scratch(source.dtype, images * pixels * padded)
    sizes = {"PIXELS": pixels, "CHANNELS": channels, "PADDED": padded}
    across = choose_block(padded, 1, 64)
    along = choose_block(pixels, 1, COPIED_PER_PROGRAM // across)
    options = {"STRIDES": source.stride[:2], "IN_TF32": in_tf32}
    buffers = {"source": source.buffer, "packed": packed}
    blocks = {"PIXEL_BLOCK": along, "CHANNEL_BLOCK": across}
    grid = [images * cdiv(pixels, along) * cdiv(padded, across)]
    launch_template(builder, "pack_input", buffers, sizes | options, blocks, grid, warps=8)
    laid_out = View.make_contiguous(packed, source.dtype, (max_images, *lengths, padded))
    image_stride, *steps, _ = laid_out.stride
    return replace(laid_out, shape=(max_images, padded, *lengths), stride=(image_stride, 1, *steps))

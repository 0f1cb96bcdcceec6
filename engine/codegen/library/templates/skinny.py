"""fp16x3 for a skinny matmul, whose large factor is read in fp32 through TMA.

That factor is its matrix, the tile's first row and its rows' mask. The other one is
split, as in `fp16x3`.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.fp16x3 import (
    by_tma,
    halves_of,
    is_accurate,
    load_notes,
    scales_for,
)


@triton.jit
def bound_losses(values, scale):
    """Count all of a row's elements if any loses bits. An exact count is slower."""
    # This drops the sign, and wraps zeros around to the top.
    ranks = (values.to(tl.uint32, bitcast=True) << 1) - 1
    least = ((tl.min(ranks, 1) + 1) >> 1).to(tl.float32, bitcast=True)
    return tl.where((least * scale < 2.0**-14) & (least != 0.0), values.shape[1], 0.0)


@triton.jit
def dot_streaming_left(left, right, first, PART, BLOCK):
    """Return a tile of left @ right.T from fp16 halves, and whether it is accurate."""
    matrix, first_row, has_row = left
    total = tl.zeros([has_row.shape[0], right[3].shape[0]], tl.float32)
    row_losses = tl.zeros(has_row.shape, tl.float32)
    largest_scale = tl.zeros(has_row.shape, tl.float32)
    # Ones from a dot give each block the dots' layout, so it is split in registers.
    zeros = tl.zeros([total.shape[0], 16], tl.float16)
    ones = tl.max(tl.dot(zeros, tl.zeros([16, total.shape[1]], tl.float16)), 1) + 1.0
    for start in range(0, PART, BLOCK):
        values = matrix.load([first_row, first + start]) * ones[:, None]
        scale, inverse = scales_for(tl.max(tl.abs(values), 1))
        left_high, left_low, _ = halves_of(values, scale)
        row_losses += bound_losses(values, scale) * inverse
        right_high, right_low = by_tma(right, start, PART, BLOCK)
        cross = tl.dot(left_low, right_high.T, tl.dot(left_high, right_low.T))
        total += tl.dot(left_high, right_high.T, cross * 2.0**-11) * inverse[:, None]
        largest_scale = tl.maximum(largest_scale, inverse)
    column_scale, column_losses = load_notes(right)
    losses = row_losses[:, None] + largest_scale[:, None] * column_losses[None, :]
    accurate = is_accurate(total, losses, has_row[:, None] & right[3][None, :])
    return total * column_scale[None, :], accurate

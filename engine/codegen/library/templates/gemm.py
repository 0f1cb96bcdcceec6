"""Tiles of a GEMM in its operands' own type.

A factor is a vector of pointers to its rows, and the mask of those that exist.
"""

import triton
import triton.language as tl


@triton.jit
def load_block(factor, start, DEPTH, STRIDE, BLOCK):
    rows, has_row = factor
    along = start + tl.arange(0, BLOCK)
    address = rows[:, None] + along.to(tl.int64)[None, :] * STRIDE
    return tl.load(address, has_row[:, None] & (along < DEPTH)[None, :], 0.0)


@triton.jit
def to_tf32(values):
    """Round to the nearest. A tensor core would truncate, and shrink every product."""
    power = (values.to(tl.int32, bitcast=True) & -(2**23)).to(tl.float32, bitcast=True)
    return tl.fma(power, 2.0**-11, values)


@triton.jit
def dot_on_tensor_cores(left, right, first, DEPTH, PART, STRIDES, BLOCK):
    """Return a tile of left @ right.T, from PART columns, in 16 bits or in TF32."""
    total = tl.zeros([left[0].shape[0], right[0].shape[0]], tl.float32)
    for start in range(0, PART, BLOCK):
        a = load_block(left, first + start, DEPTH, STRIDES[0], BLOCK)
        b = load_block(right, first + start, DEPTH, STRIDES[1], BLOCK)
        if a.dtype == tl.float32:
            total = tl.dot(to_tf32(a), to_tf32(b).T, total, input_precision="tf32")
        else:
            total = tl.dot(a, b.T, total)
    return total


@triton.jit
def dot_in_fp32(left, right, first, DEPTH, PART, STRIDES, BLOCK):
    """Return a tile of left @ right.T in fp32. Short chains of sums round less."""
    total = tl.zeros([left[0].shape[0], right[0].shape[0]], tl.float32)
    for start in range(0, PART, BLOCK):
        a = load_block(left, first + start, DEPTH, STRIDES[0], BLOCK)
        b = load_block(right, first + start, DEPTH, STRIDES[1], BLOCK)
        total = tl.fma(tl.dot(a, b.T, input_precision="ieee"), 1.0, total)
    return total


@triton.jit
def tile_of(number, row_tiles, column_tiles):
    """Return a tile's plane, row and column. Neighbors share operands in L2."""
    plane = number // (row_tiles * column_tiles)
    tile = number % (row_tiles * column_tiles)
    band = tile // (8 * column_tiles)
    height = tl.minimum(row_tiles - 8 * band, 8)
    within = tile % (8 * column_tiles)
    return plane, 8 * band + within % height, within // height

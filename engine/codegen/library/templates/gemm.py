"""Tiles of a GEMM in its operands' own type."""

import triton
import triton.language as tl


@triton.jit
def load_block(
    rows, has_row, start, DEPTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr
):
    along = start + tl.arange(0, BLOCK)
    address = rows[:, None] + along.to(tl.int64)[None, :] * STRIDE
    return tl.load(address, has_row[:, None] & (along < DEPTH)[None, :], 0.0)


@triton.jit
def to_tf32(values):
    """To the nearest. A tensor core would drop the last 13 bits, and so shrink every product."""
    power = (values.to(tl.int32, bitcast=True) & -(2**23)).to(tl.float32, bitcast=True)
    return tl.fma(power, 2.0**-11, values)


@triton.jit
def plain_product(
    left_rows,
    has_row,
    right_rows,
    has_column,
    first,
    DEPTH: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    PART: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """In the factors' own type."""
    total = tl.zeros([has_row.shape[0], has_column.shape[0]], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        left = load_block(left_rows, has_row, first + start, DEPTH, LEFT_STRIDE, DEPTH_BLOCK)
        right = load_block(right_rows, has_column, first + start, DEPTH, RIGHT_STRIDE, DEPTH_BLOCK)
        if PRECISION == "tf32":
            total = tl.dot(to_tf32(left), to_tf32(right).T, total, input_precision="tf32")
        elif PRECISION == "ieee":  # block by block, since one long chain of sums loses more
            total = tl.fma(tl.dot(left, right.T, input_precision="ieee"), 1.0, total)
        else:
            total = tl.dot(left, right.T, total)
    return total


@triton.jit
def tile_of(number, ROW_TILES: tl.constexpr, COLUMN_TILES: tl.constexpr):
    """That tile's plane, row and column. Neighbours share rows and columns in the L2 cache."""
    plane = number // (ROW_TILES * COLUMN_TILES)
    tile = number % (ROW_TILES * COLUMN_TILES)
    band = tile // (8 * COLUMN_TILES)
    height = tl.minimum(ROW_TILES - 8 * band, 8)
    within = tile % (8 * COLUMN_TILES)
    return plane, 8 * band + within % height, within // height


@triton.jit
def all_are_set(flags, first, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    places = first + tl.arange(0, BLOCK)
    return tl.min(tl.load(flags + places, places < COUNT, 1).to(tl.int32)) != 0

"""fp16x3: fp32 GEMMs on tensor cores, at fp32's accuracy.

A row is scaled by a power of two, and each element split into two fp16 halves, which
hold 23 of its 24 bits. A product is then three fp16 products. Elements more than 2**28
below their row's largest lose bits, so they are counted, and a result that they could
have changed is done again.

A split factor is its halves, its notes, the tile's first row and its rows' mask.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.gemm import load_block


@triton.jit
def scales_for(largest):
    """Return the power of two that brings `largest` under 2**15, and its inverse."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - (127 + 14)
    # The product of two scales is then exact. What overflows fp16 turns into NaN.
    exponent = tl.minimum(tl.maximum(exponent, -63), 63)
    scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves_of(values, scale):
    """Return the high half, 2**11 times the low one, and 1 where they miss bits."""
    scaled = values * scale[:, None]
    high = scaled.to(tl.float16)
    low = ((scaled - high.to(tl.float32)) * 2048.0).to(tl.float16)
    return high, low, tl.where((tl.abs(scaled) < 2.0**-14) & (values != 0.0), 1.0, 0.0)


@triton.jit
def is_accurate(product, losses, is_inside):
    """Hold the losses, each under 2**-20, to 2**-23 of the product. NaN fails too."""
    return tl.min(((tl.abs(product) >= 8.0 * losses) | ~is_inside).to(tl.int32)) == 1


@triton.jit
def split_rows(
    source,
    halves,
    notes,  # each row's inverse scale, and how many of its elements lost bits
    ROWS,  # a constant, unless the batch varies
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    HEADS: tl.constexpr,
    STRIDES: tl.constexpr,  # of the batch, the head, the row and the column
    ROW_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
):
    """Scale each fp32 row, and store it as high fp16 halves followed by low ones."""
    plane = (tl.program_id(0) // tl.cdiv(ROWS, ROW_BLOCK)).to(tl.int64)
    first_row = tl.program_id(0) % tl.cdiv(ROWS, ROW_BLOCK) * ROW_BLOCK
    rows = first_row + tl.arange(0, ROW_BLOCK)
    first = (plane % PARTS * PART).to(tl.int32)
    source += plane // PARTS // HEADS * STRIDES[0] + plane // PARTS % HEADS * STRIDES[1]
    source += rows.to(tl.int64)[:, None] * STRIDES[2]
    largest = tl.zeros([ROW_BLOCK, DEPTH_BLOCK], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        along = start + tl.arange(0, DEPTH_BLOCK)[None, :]
        is_real = (rows[:, None] < ROWS) & (along < PART) & (first + along < DEPTH)
        address = source + (first + along).to(tl.int64) * STRIDES[3]
        values = tl.load(address, is_real, 0.0, eviction_policy="evict_last")
        largest = tl.maximum(largest, tl.abs(values))
    scale, inverse = scales_for(tl.max(largest, 1))
    places = plane * ROWS + rows
    losses = tl.zeros([ROW_BLOCK, DEPTH_BLOCK], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        along = start + tl.arange(0, DEPTH_BLOCK)[None, :]
        is_stored = (rows[:, None] < ROWS) & (along < PART)
        address = source + (first + along).to(tl.int64) * STRIDES[3]
        is_real = is_stored & (first + along < DEPTH)
        values = tl.load(address, is_real, 0.0, eviction_policy="evict_first")
        high, low, lost = halves_of(values, scale)
        tl.store(halves + places[:, None] * (2 * PART) + along, high, is_stored)
        tl.store(halves + places[:, None] * (2 * PART) + PART + along, low, is_stored)
        losses += lost
    tl.store(notes + 2 * places, inverse, rows < ROWS)
    tl.store(notes + 2 * places + 1, tl.sum(losses, 1), rows < ROWS)


@triton.jit
def by_tma(factor, start, PART, BLOCK):
    halves, _, first, _ = factor
    return halves.load([first, start]), halves.load([first, PART + start])


@triton.jit
def by_pointer(factor, start, PART, BLOCK):
    """Load halves that come with their last row's number. Later rows repeat it."""
    bounded, _, first, has_row = factor
    halves, last = bounded
    rows = tl.minimum(tl.arange(0, has_row.shape[0]), last - first)
    offsets = rows[:, None] * (2 * PART) + tl.arange(0, BLOCK)[None, :]
    corner = halves + first.to(tl.int64) * (2 * PART) + start
    return tl.load(corner + offsets), tl.load(corner + PART + offsets)


@triton.jit
def load_notes(factor):
    _, notes, first, mask = factor
    places = 2 * (first.to(tl.int64) + tl.arange(0, mask.shape[0]))
    return tl.load(notes + places, mask, 1.0), tl.load(notes + places + 1, mask, 0.0)


@triton.jit
def add_products(total, cross, a_high, a_low, b_high, b_low):
    """Add a block's high product to `total`, and its two mixed ones to `cross`."""
    block = tl.dot(a_high, b_high.T)
    cross = tl.dot(a_low, b_high.T, tl.dot(a_high, b_low.T, cross))
    # A tensor core truncates its sums. Triton would move a plain `+` into it.
    return tl.fma(block, 1.0, total), cross


@triton.jit
def dot_halves(left, right, load, PART, BLOCK):
    """Return a tile of left @ right.T from fp16 halves, and whether it is accurate."""
    has_row, has_column = left[3], right[3]
    total = tl.zeros([has_row.shape[0], has_column.shape[0]], tl.float32)
    cross = tl.zeros(total.shape, tl.float32)
    for start in range(0, PART, BLOCK):
        a_high, a_low = load(left, start, PART, BLOCK)
        b_high, b_low = load(right, start, PART, BLOCK)
        total, cross = add_products(total, cross, a_high, a_low, b_high, b_low)
    total += cross * 2.0**-11
    row_scale, row_losses = load_notes(left)
    column_scale, column_losses = load_notes(right)
    losses = row_losses[:, None] + column_losses[None, :]
    accurate = is_accurate(total, losses, has_row[:, None] & has_column[None, :])
    return total * (row_scale[:, None] * column_scale[None, :]), accurate


@triton.jit
def dot_splitting_left(left, right, first, DEPTH, STRIDE, PART, BLOCK):
    """Return a tile of left @ right.T from fp16 halves, and whether it is accurate.

    The left factor comes in fp32, and is split block by block as it is loaded.
    """
    has_row, has_column = left[1], right[3]
    total = tl.zeros([has_row.shape[0], has_column.shape[0]], tl.float32)
    row_losses = tl.zeros(has_row.shape, tl.float32)
    largest_scale = tl.zeros(has_row.shape, tl.float32)
    for start in range(0, PART, BLOCK):
        values = load_block(left, first + start, DEPTH, STRIDE, BLOCK)
        scale, inverse = scales_for(tl.max(tl.abs(values), 1))
        left_high, left_low, lost = halves_of(values, scale)
        right_high, right_low = by_pointer(right, start, PART, BLOCK)
        cross = tl.dot(left_low, right_high.T, tl.dot(left_high, right_low.T))
        total += tl.dot(left_high, right_high.T, cross * 2.0**-11) * inverse[:, None]
        row_losses += tl.sum(lost, 1) * inverse
        largest_scale = tl.maximum(largest_scale, inverse)
    column_scale, column_losses = load_notes(right)
    losses = row_losses[:, None] + largest_scale[:, None] * column_losses[None, :]
    accurate = is_accurate(total, losses, has_row[:, None] & has_column[None, :])
    return total * column_scale[None, :], accurate

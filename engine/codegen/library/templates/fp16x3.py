"""fp16x3: fp32 GEMMs on tensor cores, at fp32's accuracy.

A row is scaled by a power of two, and each element split into two fp16 halves, which hold 23 of
its 24 bits. A product is then three fp16 products. Elements more than 2**28 below their row's
largest lose bits, so they are counted, and a result that they could have changed is done again.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.gemm import load_block


@triton.jit
def scales_for(largest):
    """The power of two that brings `largest` just under 2**15, and its inverse."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - (127 + 14)
    # So that the product of two scales is exact. What then overflows fp16 turns into NaN.
    exponent = tl.minimum(tl.maximum(exponent, -63), 63)
    scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves_of(values, scale):
    """The high half, 2**11 times the low half, and 1 where the two miss some bits."""
    scaled = values * scale[:, None]
    high = scaled.to(tl.float16)
    low = ((scaled - high.to(tl.float32)) * 2048.0).to(tl.float16)
    return high, low, tl.where((tl.abs(scaled) < 2.0**-14) & (values != 0.0), 1.0, 0.0)


@triton.jit
def is_accurate(product, losses, is_inside):
    """Each loss is under 2**-35 times 2**15, so this holds them to 2**-23. NaN fails too."""
    return tl.min(((tl.abs(product) >= 8.0 * losses) | ~is_inside).to(tl.int32)) == 1


@triton.jit
def split_rows(
    source,
    halves,
    notes,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    HEADS: tl.constexpr,
    BATCH_STRIDES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
):
    """Each part of a row becomes its high halves and then its low ones, padded with zeros.

    Its two notes are its inverse scale and the number of its elements that lost bits.
    """
    plane = (tl.program_id(0) // tl.cdiv(ROWS, ROW_BLOCK)).to(tl.int64)
    rows = tl.program_id(0) % tl.cdiv(ROWS, ROW_BLOCK) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    first = (plane % PARTS * PART).to(tl.int32)
    source += plane // PARTS // HEADS * BATCH_STRIDES[0] + plane // PARTS % HEADS * BATCH_STRIDES[1]
    source += rows.to(tl.int64)[:, None] * ROW_STRIDE
    largest = tl.zeros([ROW_BLOCK, DEPTH_BLOCK], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        along = start + tl.arange(0, DEPTH_BLOCK)[None, :]
        is_real = (rows[:, None] < ROWS) & (along < PART) & (first + along < DEPTH)
        address = source + (first + along).to(tl.int64) * DEPTH_STRIDE
        values = tl.load(address, is_real, 0.0, eviction_policy="evict_last")
        largest = tl.maximum(largest, tl.abs(values))
    scale, inverse = scales_for(tl.max(largest, 1))
    places = plane * ROWS + rows
    losses = tl.zeros([ROW_BLOCK, DEPTH_BLOCK], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        along = start + tl.arange(0, DEPTH_BLOCK)[None, :]
        is_stored = (rows[:, None] < ROWS) & (along < PART)
        address = source + (first + along).to(tl.int64) * DEPTH_STRIDE
        is_real = is_stored & (first + along < DEPTH)
        values = tl.load(address, is_real, 0.0, eviction_policy="evict_first")
        high, low, lost = halves_of(values, scale)
        tl.store(halves + places[:, None] * (2 * PART) + along, high, is_stored)
        tl.store(halves + places[:, None] * (2 * PART) + PART + along, low, is_stored)
        losses += lost
    tl.store(notes + 2 * places, inverse, rows < ROWS)
    tl.store(notes + 2 * places + 1, tl.sum(losses, 1), rows < ROWS)


@triton.jit
def load_halves(
    halves,
    first,
    start,
    PART: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    BY_DESCRIPTOR: tl.constexpr,
):
    """Rows past the last are zeros or copies, whose products nobody reads."""
    if BY_DESCRIPTOR:
        high = halves.load([first, start])
        low = halves.load([first, PART + start])
    else:
        rows = tl.minimum(tl.arange(0, BLOCK), LAST - first)
        offsets = rows[:, None] * (2 * PART) + tl.arange(0, DEPTH_BLOCK)[None, :]
        corner = halves + first.to(tl.int64) * (2 * PART) + start
        high = tl.load(corner + offsets)
        low = tl.load(corner + PART + offsets)
    return high, low


@triton.jit
def load_notes(notes, first, is_inside):
    places = 2 * (first.to(tl.int64) + tl.arange(0, is_inside.shape[0]))
    return tl.load(notes + places, is_inside, 1.0), tl.load(notes + places + 1, is_inside, 0.0)


@triton.jit
def product_of_halves(
    left,
    left_notes,
    first_row,
    has_row,
    right,
    right_notes,
    first_column,
    has_column,
    PART: tl.constexpr,
    LAST_ROW: tl.constexpr,
    LAST_COLUMN: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    BY_DESCRIPTOR: tl.constexpr,
):
    """A tile of the product of two factors that `split_rows` made, and whether it is accurate."""
    ROWS: tl.constexpr = has_row.shape[0]
    COLUMNS: tl.constexpr = has_column.shape[0]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    cross = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        left_high, left_low = load_halves(
            left, first_row, start, PART, LAST_ROW, ROWS, DEPTH_BLOCK, BY_DESCRIPTOR
        )
        right_high, right_low = load_halves(
            right, first_column, start, PART, LAST_COLUMN, COLUMNS, DEPTH_BLOCK, BY_DESCRIPTOR
        )
        block = tl.dot(left_high, right_high.T)
        cross = tl.dot(left_high, right_low.T, cross)
        cross = tl.dot(left_low, right_high.T, cross)
        # A tensor core truncates its sums. Triton would move a plain `+` into it.
        total = tl.fma(block, 1.0, total)
    total += cross * 2.0**-11
    row_scale, row_losses = load_notes(left_notes, first_row, has_row)
    column_scale, column_losses = load_notes(right_notes, first_column, has_column)
    losses = row_losses[:, None] + column_losses[None, :]
    accurate = is_accurate(total, losses, has_row[:, None] & has_column[None, :])
    return total * (row_scale[:, None] * column_scale[None, :]), accurate


@triton.jit
def product_splitting_left(
    left_rows,
    first,
    has_row,
    right,
    right_notes,
    first_column,
    has_column,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    PART: tl.constexpr,
    LAST_COLUMN: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
):
    """The same, for a left factor that is read only once or twice: it is split block by block."""
    ROWS: tl.constexpr = has_row.shape[0]
    COLUMNS: tl.constexpr = has_column.shape[0]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    row_losses = tl.zeros([ROWS], tl.float32)
    largest_scale = tl.zeros([ROWS], tl.float32)
    for start in range(0, PART, DEPTH_BLOCK):
        values = load_block(left_rows, has_row, first + start, DEPTH, DEPTH_STRIDE, DEPTH_BLOCK)
        scale, inverse = scales_for(tl.max(tl.abs(values), 1))
        left_high, left_low, lost = halves_of(values, scale)
        right_high, right_low = load_halves(
            right, first_column, start, PART, LAST_COLUMN, COLUMNS, DEPTH_BLOCK, False
        )
        cross = tl.dot(left_low, right_high.T, tl.dot(left_high, right_low.T))
        total += tl.dot(left_high, right_high.T, cross * 2.0**-11) * inverse[:, None]
        row_losses += tl.sum(lost, 1) * inverse
        largest_scale = tl.maximum(largest_scale, inverse)
    column_scale, column_losses = load_notes(right_notes, first_column, has_column)
    losses = row_losses[:, None] + largest_scale[:, None] * column_losses[None, :]
    accurate = is_accurate(total, losses, has_row[:, None] & has_column[None, :])
    return total * column_scale[None, :], accurate

"""A depthwise convolution whose window slides down a strip of the image.

A lane is one channel of one strip. Each tuple holds a vector of lanes for each place,
so that all of it stays in one thread's registers. A step is a stride's rows.
"""

import triton
import triton.language as tl


@triton.jit
def load_taps(weights, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    taps = ()
    for tap in tl.static_range(COUNT):
        taps += (tl.load(weights + tap * STRIDE).to(tl.float32),)
    return taps


@triton.jit
def make_sums(lanes, COUNT: tl.constexpr):
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros(lanes.shape, tl.float32),)
    return sums


@triton.jit
def load_step(strip, has_lane, left, top, bottom, SOURCE, STEP, INNER):
    """Return the strip's rows from `top` on, with zeros outside the image.

    `strip` points to column `left` of row 0. No row is read from `bottom` on. The
    columns in the range INNER are not padding in any strip.
    """
    LENGTH: tl.constexpr = SOURCE[0]  # of a row
    ROW_STRIDE: tl.constexpr = SOURCE[1]
    COLUMN_STRIDE: tl.constexpr = SOURCE[2]
    ROWS: tl.constexpr = STEP[0]
    COLUMNS: tl.constexpr = STEP[1]
    values = ()
    for row in tl.static_range(ROWS):
        start = strip + (top + row) * ROW_STRIDE
        has_row = has_lane & ((top + row >= 0) & (top + row < bottom))
        for column in tl.static_range(COLUMNS):
            mask = has_row
            if column < INNER[0]:
                mask &= left >= -column
            if column >= INNER[1]:
                mask &= left < LENGTH - column
            values += (tl.load(start + column * COLUMN_STRIDE, mask, 0.0),)
    return values


@triton.jit
def add_step(sums, values, taps, STEP, WINDOW, SUMS):
    """Drop the row of sums that was complete, start one, and add a step to them all."""
    ROWS: tl.constexpr = STEP[0]
    COLUMNS: tl.constexpr = STEP[1]
    TAP_ROWS: tl.constexpr = WINDOW[0]
    TAP_COLUMNS: tl.constexpr = WINDOW[1]
    STRIDE: tl.constexpr = WINDOW[2]  # from column to column
    DEPTH: tl.constexpr = SUMS[0]  # output rows that one step is part of
    WIDTH: tl.constexpr = SUMS[1]
    added = ()
    for age in tl.static_range(DEPTH - 1, -1, -1):
        for column in tl.static_range(WIDTH):
            total = tl.zeros(taps[0].shape, tl.float32)
            if age > 0:
                total = sums[(DEPTH - age) * WIDTH + column]
            for row in tl.static_range(ROWS):
                if age * ROWS + row < TAP_ROWS:
                    for at in tl.static_range(TAP_COLUMNS):
                        value = values[row * COLUMNS + column * STRIDE + at]
                        tap = taps[(age * ROWS + row) * TAP_COLUMNS + at]
                        total += value.to(tl.float32) * tap
            added += (total,)
    return added


@triton.jit
def add_padding(sums, taps, STEP, WINDOW, SUMS):
    """Add a step of padding, as `add_step` would add zeros.

    It adds the same to every column: nothing, or NaN if a weight is not finite.
    """
    STEP_TAPS: tl.constexpr = STEP[0] * WINDOW[1]
    TAPS: tl.constexpr = WINDOW[0] * WINDOW[1]
    DEPTH: tl.constexpr = SUMS[0]
    WIDTH: tl.constexpr = SUMS[1]
    added = ()
    for age in tl.static_range(DEPTH - 1, -1, -1):
        padding = tl.zeros(taps[0].shape, tl.float32)
        for tap in tl.static_range(age * STEP_TAPS, (age + 1) * STEP_TAPS):
            if tap < TAPS:
                padding += 0.0 * taps[tap]
        for column in tl.static_range(WIDTH):
            total = padding
            if age > 0:
                total += sums[(DEPTH - age) * WIDTH + column]
            added += (total,)
    return added

"""Work on whole rows, between or in the place of products."""

import triton
import triton.language as tl


@triton.jit
def softmax_in_place(
    scores,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Replace each row of scores by softmax(SCALE * row), with any causal mask."""
    keys = tl.arange(0, KEY_BLOCK)
    row = scores + tl.program_id(0).to(tl.int64) * KEYS + keys
    is_seen = keys < KEYS
    if IS_CAUSAL:
        is_seen &= keys <= tl.program_id(0) % QUERIES
    scaled = tl.where(is_seen, tl.load(row, is_seen, 0.0) * SCALE, float("-inf"))
    weights = tl.exp(scaled - tl.max(scaled))
    tl.debug_barrier()  # several threads may each have loaded one element
    tl.store(row, weights / tl.sum(weights), keys < KEYS)


@triton.jit
def mean_of_columns(
    right,
    means,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
):
    """Store the mean of a matrix's columns, in float64, so that no accuracy is lost."""
    along = tl.program_id(0).to(tl.int64) * DEPTH_BLOCK + tl.arange(0, DEPTH_BLOCK)
    total = tl.zeros([DEPTH_BLOCK, COLUMN_BLOCK], tl.float64)
    for start in range(0, COLUMNS, COLUMN_BLOCK):
        columns = start + tl.arange(0, COLUMN_BLOCK).to(tl.int64)[None, :]
        address = right + along[:, None] * DEPTH_STRIDE + columns * COLUMN_STRIDE
        total += tl.load(address, (along[:, None] < DEPTH) & (columns < COLUMNS), 0.0)
    tl.store(means + along, tl.sum(total, 1) / COLUMNS, along < DEPTH)


@triton.jit
def mean_of_product(
    left,
    right,
    means,
    bias,
    result,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEFT_STRIDES: tl.constexpr,
    RIGHT_STRIDES: tl.constexpr,
    BIAS_STRIDES: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
):
    """Fill each row of left @ right with its mean, plus the bias. Only its sum is used.

    That mean is the row of `left` times the mean of the columns of `right`.
    """
    number = tl.program_id(0).to(tl.int64)
    row = left + number * LEFT_STRIDES[0]
    mean = dot_in_float64(row, means, DEPTH, LEFT_STRIDES[1], 1, DEPTH_BLOCK)
    # Whether infinities meet as NaN depends on the order, so keep it for them.
    if mean - mean != 0.0:
        mean = tl.zeros([], tl.float64)
        for column in range(COLUMNS):
            other = right + tl.cast(column, tl.int64) * RIGHT_STRIDES[1]
            mean += dot_in_float64(
                row, other, DEPTH, LEFT_STRIDES[1], RIGHT_STRIDES[0], DEPTH_BLOCK
            )
        mean /= COLUMNS
    for start in range(0, COLUMNS, COLUMN_BLOCK):
        columns = start + tl.arange(0, COLUMN_BLOCK).to(tl.int64)
        values = mean + tl.zeros([COLUMN_BLOCK], tl.float64)
        if BIAS_STRIDES is not None:
            places = number * BIAS_STRIDES[0] + columns * BIAS_STRIDES[1]
            values += tl.load(bias + places, columns < COLUMNS, 0.0)
        tl.store(result + number * RESULT_STRIDE + columns, values, columns < COLUMNS)


@triton.jit
def dot_in_float64(left, right, DEPTH, LEFT_STRIDE, RIGHT_STRIDE, BLOCK):
    total = tl.zeros([BLOCK], tl.float64)
    for start in range(0, DEPTH, BLOCK):
        along = start + tl.arange(0, BLOCK).to(tl.int64)
        factor = tl.load(left + along * LEFT_STRIDE, along < DEPTH, 0.0).to(tl.float64)
        other = tl.load(right + along * RIGHT_STRIDE, along < DEPTH, 0.0).to(tl.float64)
        total += factor * other
    return tl.sum(total)

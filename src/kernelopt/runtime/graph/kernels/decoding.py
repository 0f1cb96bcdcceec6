"""Flash-decoding: attention of one query, over only the keys that a mask shows.

The keys from the first visible one to the last are split evenly over programs. Heads
that share their keys are the rows of one program, which reads those keys once.
"""

import triton
import triton.language as tl


@triton.jit
def _load_bias(mask, step, fill, at, end):
    """Return the mask as what it adds to the scores, which is `fill` for False."""
    bias = tl.load(mask + at * step, at < end, 0)
    if mask.dtype.element_ty == tl.int1:
        bias = tl.where(bias, 0.0, fill)
    return tl.where(at < end, bias.to(tl.float32), float("-inf"))


@triton.jit
def _find_visible(mask, step, fill, keys, HIDING: tl.constexpr, SCAN: tl.constexpr):
    """Return the span of the keys to read, and the highest bias that hides a key."""
    first = tl.full((SCAN,), keys, tl.int32)
    end = tl.zeros((SCAN,), tl.int32)
    top = tl.full((SCAN,), float("-inf"), tl.float32)
    for start in range(0, keys, SCAN):
        at = start + tl.arange(0, SCAN)
        bias = _load_bias(mask, step, fill, at, keys)
        first = tl.where(bias <= HIDING, first, tl.minimum(first, at))
        end = tl.where(bias <= HIDING, end, at + 1)
        top = tl.maximum(top, bias)
    first, end = tl.min(first), tl.max(end)
    # A finite bias hides a key only beside a far higher one.
    is_low = tl.max(top) < HIDING / 2
    first, end = tl.where(is_low, 0, first), tl.where(is_low, keys, end)
    return first, end, tl.where(is_low, float("-inf"), HIDING)


@triton.jit
def _or_zero(top):
    """Return what to subtract from scores. Where all are -inf, they must stay so."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _normalize(weighted, total):
    """Divide by the sum of the weights. With no weight at all, the output is 0."""
    return weighted / tl.where(total == 0, 1.0, total)


@triton.jit
def attend_split(
    query, key, value, mask, out, tops, totals,
    query_batch, query_head, query_column,
    key_batch, key_head, key_row, key_column,
    value_batch, value_head, value_row, value_column,
    mask_batch, mask_head, mask_column,
    heads, keys, scale, fill,
    COPIES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    HIDING: tl.constexpr, SCAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Attend to one split of the keys. Without `tops` it is the only one, and final."""
    line = tl.program_id(0).to(tl.int64) * ROWS
    split, splits = tl.program_id(1), tl.num_programs(1)
    batch, head = line // heads, line % heads
    rows, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    is_output = (rows[:, None] < ROWS) & (columns < WIDTH)
    query += batch * query_batch + (head + rows[:, None]) * query_head
    queries = tl.load(query + columns * query_column, is_output, 0.0)
    key += batch * key_batch + head // COPIES * key_head + columns * key_column
    value += batch * value_batch + head // COPIES * value_head + columns * value_column
    mask += batch * mask_batch + head * mask_head
    step = tl.cast(mask_column, tl.int64)

    first, end, cutoff = _find_visible(mask, step, fill, keys, HIDING, SCAN)
    first = first // 16 * 16
    share = tl.cdiv(tl.maximum(end - first, 0), 16 * splits) * 16
    first += split * share
    end = tl.minimum(first + share, tl.minimum(tl.cdiv(end, 16) * 16, keys))

    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    weighted = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(first, end, BLOCK_N):
        at = (start + tl.arange(0, BLOCK_N)).to(tl.int64)
        bias = _load_bias(mask, step, fill, at, end)
        is_hidden = bias <= cutoff
        is_read = ~is_hidden[:, None] & (columns < WIDTH)
        block = tl.load(key + at[:, None] * key_row, is_read, 0.0)
        values = tl.load(value + at[:, None] * value_row, is_read, 0.0)
        scores = tl.dot(queries, block.T, input_precision="ieee") * scale
        scores = tl.where(is_hidden[None, :], float("-inf"), scores + bias[None, :])
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - _or_zero(new_top)[:, None])
        decay = tl.exp(top - _or_zero(new_top))
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weights = weights.to(values.dtype)
        weighted = tl.dot(weights, values, weighted, input_precision="ieee")

    parts = (line + rows) * splits + split
    if tops is None:
        weighted = _normalize(weighted, total[:, None])
    else:
        tl.store(tops + parts, top, rows < ROWS)
        tl.store(totals + parts, total, rows < ROWS)
    tl.store(out + parts[:, None] * WIDTH + columns, weighted, is_output)


@triton.jit
def combine_splits(
    weighted, tops, totals, out, splits,
    WIDTH: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Bring one head's splits to a common maximum, and add them up."""
    line = tl.program_id(0).to(tl.int64)
    split, columns = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    parts, is_part = line * splits + split, split < splits
    top = tl.load(tops + parts, is_part, float("-inf"))
    total = tl.load(totals + parts, is_part, 0.0)
    is_stored = is_part[:, None] & (columns < WIDTH)
    sums = tl.load(weighted + parts[:, None] * WIDTH + columns, is_stored, 0.0)
    decay = tl.exp(top - _or_zero(tl.max(top)))
    result = _normalize(tl.sum(sums * decay[:, None], 0), tl.sum(total * decay))
    tl.store(out + line * WIDTH + columns, result, columns < WIDTH)

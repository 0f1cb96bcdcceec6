"""Attention within windows that are small enough for one tile."""

import triton
import triton.language as tl


@triton.jit
def attend_windows(
    query,
    key,
    value,
    bias,
    mask,
    out,
    query_batch,
    query_head,
    query_row,
    key_batch,
    key_head,
    key_row,
    value_batch,
    value_head,
    value_row,
    bias_window,
    bias_head,
    bias_row,
    mask_window,
    mask_head,
    mask_row,
    windows,
    images,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_MASK: tl.constexpr,
    EMPTY_IS_NAN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Attend with one head in one window of many images, which share their bias."""
    program = tl.program_id(0)
    head = (program % HEADS).to(tl.int64)
    window = (program // HEADS % windows).to(tl.int64)
    first, stride = program // HEADS // windows, tl.num_programs(0) // HEADS // windows

    rows = tl.arange(0, BLOCK).to(tl.int64)[:, None]
    columns, dims = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_D)[None, :]
    is_score = (rows < TOKENS) & (columns < TOKENS)
    bias += window * bias_window + head * bias_head + rows * bias_row + columns
    added = tl.load(bias, is_score, 0.0).to(tl.float32)
    if HAS_MASK:
        mask += window * mask_window + head * mask_head + rows * mask_row + columns
        added += tl.load(mask, is_score, 0.0).to(tl.float32)

    is_element = (rows < TOKENS) & (dims < DIM)
    query += head * query_head + rows * query_row + dims
    key += head * key_head + rows * key_row + dims
    value += head * value_head + rows * value_row + dims
    out += (rows * HEADS + head) * DIM + dims
    for image in tl.range(first, images, stride, num_stages=STAGES):
        batch = tl.cast(image, tl.int64) * windows + window
        q = tl.load(query + batch * query_batch, is_element, 0.0)
        k = tl.load(key + batch * key_batch, is_element, 0.0)
        v = tl.load(value + batch * value_batch, is_element, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE + added
        scores = tl.where(columns < TOKENS, scores, -float("inf"))
        top = tl.max(scores, 1)[:, None]
        top = tl.where(top == -float("inf"), 0.0, top)
        weights = tl.exp2((scores - top) * 1.4426950408889634)
        total = tl.sum(weights, 1)[:, None]
        if not EMPTY_IS_NAN:
            total = tl.where(total == 0, 1.0, total)
        result = tl.dot(weights.to(v.dtype), v, input_precision="ieee") * (1 / total)
        tl.store(out + batch * (TOKENS * HEADS * DIM), result, is_element)

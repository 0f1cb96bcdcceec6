"""Flash attention that skips the tiles which a mask hides, and their scan."""

import triton
import triton.language as tl


@triton.jit
def scan_mask(
    mask,
    spans,
    mask_batch,
    mask_head,
    mask_row,
    heads,
    queries,
    keys,
    KIND: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """For each block of rows, store two ranges of tiles.

    The outer one holds all that is not hidden. Within the inner one, the mask is clear.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(queries, BLOCK_M)
    sample = program // blocks
    rows = tl.minimum(program % blocks * BLOCK_M + tl.arange(0, BLOCK_M), queries - 1)
    mask += sample // heads * mask_batch + sample % heads * mask_head
    start, clear_start, clear_stop, stop = 0, 0, 0, 0
    for at in tl.range(tl.cdiv(keys, BLOCK_N), num_stages=3):
        columns = at * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tile = tl.load(mask + rows[:, None] * mask_row + columns, columns < keys, 0)
        if KIND == "add":
            state = tl.where(tile <= HIDDEN, 2, tl.where(tile == 0, 1, 3))
        else:
            state = tl.where(tile == (KIND == "keep"), 1, 2)
        state = tl.reduce(tl.where(columns < keys, state, 2), None, _either)
        if (
            state != 2
        ):  # bit 0 says that some key is seen, and bit 1 that some is masked
            start = tl.where(stop == 0, at, start)
            stop = at + 1
        if (state == 1) & ((clear_stop == 0) | (clear_stop == at)):
            clear_start = tl.where(clear_stop == 0, at, clear_start)
            clear_stop = at + 1
    tl.store(spans + 4 * program, start)
    tl.store(spans + 4 * program + 1, tl.maximum(start, clear_start))
    tl.store(spans + 4 * program + 2, tl.maximum(start, clear_stop))
    tl.store(spans + 4 * program + 3, stop)


@triton.jit
def _either(left, right):
    return left | right


@triton.jit
def _sweep(
    state,
    q,
    tiles,
    steps,
    ranges,
    keys,
    in_head,
    SCALE: tl.constexpr,
    KIND: tl.constexpr,
    FILL: tl.constexpr,
    ADDS_FILL: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Go on with the online softmax over a range of tiles, but for a gap in it."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    acc, top, total = state
    key, value, mask, bias = tiles
    key_row, value_row = steps
    start, gap_start, gap_stop, stop = ranges
    gap = gap_stop - gap_start
    # With a step of 1, ptxas 12.8 waits for each matrix instruction (C7515).
    for step in tl.range(
        start * BLOCK_N, (stop - gap) * BLOCK_N, BLOCK_N, num_stages=STAGES
    ):
        at = tl.where(step < gap_start * BLOCK_N, step, step + gap * BLOCK_N)
        is_key = (at + tl.arange(0, BLOCK_N) < keys) | IS_WHOLE
        k = tl.load(
            key + tl.cast(at, tl.int64) * key_row, is_key[:, None] & in_head, 0.0
        )
        scores = tl.dot(q, tl.trans(k))
        if KIND == "clear" and not HAS_BIAS:
            new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
            base = tl.where(new_top == -float("inf"), 0.0, new_top)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - (base * LOG2_E)[:, None])
        else:
            added = 0.0
            if HAS_BIAS:
                added = tl.load(bias + at, is_key[None, :], 0.0).to(tl.float32)
            if KIND != "clear":
                tile = tl.load(mask + at, is_key[None, :], 0)
            if KIND == "add":
                added += tile.to(tl.float32)
            elif KIND != "clear" and ADDS_FILL:
                added = tl.where(tile == (KIND == "keep"), added, FILL)
            biased = scores * SCALE + added
            if KIND != "clear" and KIND != "add" and not ADDS_FILL:
                biased = tl.where(tile == (KIND == "keep"), biased, FILL)
            biased = tl.where(is_key[None, :], biased, -float("inf"))
            new_top = tl.maximum(top, tl.max(biased, 1))
            base = tl.where(new_top == -float("inf"), 0.0, new_top)
            # Scaled before the subtraction, the lowest float would overflow.
            weights = tl.exp2((biased - base[:, None]) * LOG2_E)
        decay = tl.exp2((top - base) * LOG2_E)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        v = tl.load(
            value + tl.cast(at, tl.int64) * value_row, is_key[:, None] & in_head, 0.0
        )
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])
    return acc, top, total


@triton.jit
def attend_spans(
    query,
    key,
    value,
    mask,
    bias,
    spans,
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
    mask_batch,
    mask_head,
    mask_row,
    bias_batch,
    bias_head,
    bias_row,
    spans_batch,
    spans_head,
    spans_block,
    mask_period,
    bias_period,
    queries,
    keys,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    KIND: tl.constexpr,
    HIDDEN: tl.constexpr,
    ADDS_FILL: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    EMPTY_IS_NAN: tl.constexpr,
    IS_EVEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Attend with one block of one head's queries. `out` has heads within rows."""
    program, blocks = tl.program_id(0), tl.cdiv(queries, BLOCK_M)
    block = blocks - 1 - program % blocks  # under a causal mask, the longest go first
    head = (program // blocks % HEADS).to(tl.int64)
    batch = program // blocks // HEADS
    in_mask = (batch % mask_period).to(tl.int64)
    in_bias = (batch % bias_period).to(tl.int64)
    batch = batch.to(tl.int64)
    spans += in_mask * spans_batch + head * spans_head + block * spans_block
    start, clear_start = tl.load(spans), tl.load(spans + 1)
    clear_stop, stop = tl.load(spans + 2), tl.load(spans + 3)

    places = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rows = tl.minimum(places, queries - 1).to(tl.int64)
    columns, dims = tl.arange(0, BLOCK_N).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    in_head = (dims < DIM) | (DIM == BLOCK_D)
    query += batch * query_batch + head * query_head
    key += batch * key_batch + head // GROUP * key_head
    value += batch * value_batch + head // GROUP * value_head
    mask += in_mask * mask_batch + head * mask_head
    bias += in_bias * bias_batch + head * bias_head
    q = tl.load(query + rows * query_row + dims, in_head, 0.0)
    tiles = (
        key + columns[:, None] * key_row + dims,
        value + columns[:, None] * value_row + dims,
        mask + rows * mask_row + columns[None, :],
        bias + rows * bias_row + columns[None, :],
    )
    steps = (key_row, value_row)
    state = (
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
        tl.full((BLOCK_M,), -float("inf"), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    # First come the keys that need no mask, and then the others that it lets be seen.
    # Hidden keys have weight only in a row that has seen nothing else.
    for phase in tl.static_range(3 if -float("inf") < HIDDEN else 2):
        if phase == 0:
            ranges = (clear_start, 0, 0, clear_stop)
        elif phase == 1:
            ranges = (start, clear_start, clear_stop, stop)
        else:
            is_blind = tl.min(state[1], 0) <= HIDDEN / 2
            ranges = (0, start, stop, tl.where(is_blind, tl.cdiv(keys, BLOCK_N), 0))
        if ranges[0] < ranges[3] - (ranges[2] - ranges[1]):  # or spare the prefetch
            state = _sweep(
                state,
                q,
                tiles,
                steps,
                ranges,
                keys,
                in_head,
                SCALE,
                "clear" if phase == 0 else KIND,
                HIDDEN,
                ADDS_FILL,
                HAS_BIAS,
                IS_EVEN or phase == 0,
                BLOCK_N,
                STAGES if phase == 0 else 2,
            )
    acc, _, total = state
    if not EMPTY_IS_NAN:
        total = tl.where(total == 0, 1.0, total)
    out += ((batch * queries + rows) * HEADS + head) * DIM + dims
    tl.store(out, acc * (1 / total)[:, None], (places < queries) & in_head)

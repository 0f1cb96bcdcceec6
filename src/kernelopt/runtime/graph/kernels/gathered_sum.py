"""The kernel of `rules/gathered_sum.py`."""

import triton
import triton.language as tl


@triton.jit
def sum_block(
    rows,
    index,
    weights,
    out,
    count,
    width,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sum one block of a token's weighted rows. An index out of range reads zeros."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        row = tl.load(index + token * TERMS + term)
        is_read = (columns < width) & (row >= 0) & (row < count)
        block = tl.load(rows + row * width + columns, is_read, 0.0).to(tl.float32)
        total += block * tl.load(weights + token * TERMS + term)
    tl.store(out + token * width + columns, total, columns < width)

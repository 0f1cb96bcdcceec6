"""The kernels of `rules/cross_entropy.py`."""

import triton
import triton.language as tl


@triton.jit
def reduce_row(
    logits,
    row_maxima,
    log_totals,
    length,
    classes,
    batch_stride,
    row_stride,
    LANES: tl.constexpr,
):
    """Reduce one row of logits in one read, with an online softmax for each lane.

    A lane takes an aligned vector of 8 logits, wherever the row starts. It rescales its
    sum once for each vector, so a logit costs little more than one exponential.
    """
    row = tl.program_id(0).to(tl.int64)
    start = row // length * batch_stride + row % length * row_stride
    end = start + classes
    first = (start + 7) // 8
    last = tl.maximum(end // 8, first)
    within = tl.arange(0, 8)

    # A finite start keeps -inf - -inf out of the lanes that have seen no logit yet.
    maxima = tl.full([LANES], -3.4028234663852886e38, tl.float32)
    totals = tl.zeros([LANES], tl.float32)
    for done in range(0, classes // 8, LANES):
        vectors = first + done + tl.arange(0, LANES)[:, None]
        pointers = logits + vectors * 8 + within[None, :]
        block = tl.load(pointers, vectors < last, float("-inf")).to(tl.float32)
        raised = tl.maximum(maxima, tl.max(block, 1))
        totals *= tl.exp(maxima - raised)
        totals += tl.sum(tl.exp(block - raised[:, None]), 1)
        maxima = raised

    # These are the logits before the first vector, and those after the last.
    is_head = tl.arange(0, 16) < 8
    at = tl.where(is_head, start, last * 8 - 8) + tl.arange(0, 16)
    is_edge = at < tl.where(is_head, tl.minimum(first * 8, end), end)
    edges = tl.load(logits + at, is_edge, float("-inf")).to(tl.float32)

    maximum = tl.maximum(tl.max(maxima), tl.max(edges))
    total = tl.sum(totals * tl.exp(maxima - maximum)) + tl.sum(tl.exp(edges - maximum))
    tl.store(row_maxima + row, maximum)
    tl.store(log_totals + row, tl.log(total))


@triton.jit
def differentiate_block(
    logits,
    labels,
    row_maxima,
    log_totals,
    upstream,
    gradient,
    length,
    classes,
    batch_stride,
    row_stride,
    BLOCK: tl.constexpr,
):
    """Write one block of one row of the gradient, which is contiguous."""
    blocks = tl.cdiv(classes, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    logits += row // length * batch_stride + row % length * row_stride
    block = tl.load(logits + columns, columns < classes).to(tl.float32)
    softmax = tl.exp(block - tl.load(row_maxima + row) - tl.load(log_totals + row))
    is_label = columns == tl.load(labels + row).to(tl.int32)
    block = tl.where(is_label, softmax - 1, softmax) * tl.load(upstream + row)
    tl.store(gradient + row * classes + columns, block, columns < classes)

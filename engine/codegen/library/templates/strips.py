"""fp16x3 for a short K, where a program walks along a strip of tiles.

Each tile would read as many bytes as it writes. So the left factor's halves are loaded
once for the strip, and held. A split factor is as in `fp16x3`.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.fp16x3 import is_accurate, load_notes


@triton.jit
def hold_halves(factor, load, PART, BLOCK):
    """Return the high and the low halves of each block of a factor's rows."""
    held = ()
    for start in tl.static_range(0, PART, BLOCK):
        held += (load(factor, start, PART, BLOCK),)
    return held


@triton.jit
def count_losses(factor):
    """Return the most elements that lost bits in any row. An overflow counts as one."""
    inverse, losses = load_notes(factor)
    return tl.max(losses + tl.where(inverse < 2.0**63, 0.0, 1.0))


@triton.jit
def dot_held_halves(held, row_scale, has_row, right, load, losses, PART, BLOCK):
    """Return a tile of left @ right.T from fp16 halves, and whether it is accurate.

    `losses` is the most that any row and any column have together. It is seldom over 0.
    """
    has_column = right[3]
    column_scale = load_notes(right)[0]  # the dots hide this load
    loaded = hold_halves(right, load, PART, BLOCK)
    total = tl.zeros([has_row.shape[0], has_column.shape[0]], tl.float32)
    for step in tl.static_range(PART // BLOCK):
        total = tl.dot(held[step][0], loaded[step][1].T, total)
        total = tl.dot(held[step][1], loaded[step][0].T, total)
    for step in tl.static_range(PART // BLOCK):
        block = tl.dot(held[step][0], loaded[step][0].T)
        # A tensor core truncates its sums. Triton would move a plain `+` into it.
        total = tl.fma(total, 1.0 if step else 2.0**-11, block)
    accurate = losses == 0.0
    if losses > 0.0:
        accurate = is_accurate(total, losses, has_row[:, None] & has_column[None, :])
    return total * (row_scale[:, None] * column_scale[None, :]), accurate

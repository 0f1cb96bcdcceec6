"""Chooses the row counts that stand for a whole range."""

import re
from collections.abc import Collection

from kernelopt.engine.backends.handwritten.edits.domains import ROWS, evaluate
from kernelopt.engine.core.recording import RowRange

ALIGNMENT = 16  # Triton compiles other code for an integer that is a multiple of this, or is 1
NEAR_COUNTS = 512


def choose_ragged(rows: RowRange, examined: Collection[int]) -> list[int]:
    """Return counts that end just after, just before and with a block, whatever its power of two.

    More follow until, with those `examined`, they reach each variant that Triton would compile.
    """
    low, high = rows.low, rows.high
    roundest = _find_roundest(low + 1, high)
    chosen = [_find_roundest(low, min(2 * low, high) - 1) + 1, roundest - 1]
    chosen += [roundest] if roundest not in examined else []
    formulas = {text for text in rows.facts.values() if ROWS in text}

    def specialize(count: int) -> object:
        values = (value for text in formulas for value in evaluate(text, count))
        return tuple((v == 1, v % ALIGNMENT == 0) for v in values if type(v) is int)

    blocks = {int(block) for text in formulas for block in re.findall(r"// (\d+)", text)}
    steps = range(ALIGNMENT + 1)
    far = {low + block * i + j for block in blocks for i in steps for j in steps}
    reached = {*map(specialize, (*examined, *chosen))}
    for count in sorted({*range(low, low + NEAR_COUNTS), *far}):
        if count <= high and (variant := specialize(count)) not in reached:
            reached.add(variant)
            chosen.append(count)
    return [*dict.fromkeys(chosen)]


def _find_roundest(low: int, high: int) -> int:
    """Return the number from `low` to `high` that the highest power of two divides."""
    shift = ((low - 1) ^ high).bit_length() - 1
    return high >> shift << shift

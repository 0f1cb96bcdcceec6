"""Makes rows of a drawn input degenerate: zero, constant, masked or fully kept.

Each function takes the input, the set's seed, and whether the input is the largest of its call.
"""

import math
import random

from torch import Tensor

from kernelopt.engine.worker.measure.inputs.storage import Input

# Sums of a power of two are exact. A small one keeps its mean's rounding under a norm's epsilon.
ROW_CONSTANT = 2.0**-14


def zero_rows(it: Input, seed: int, is_largest: bool) -> None:
    if it.is_sorted:
        return
    if it.mask_values:
        _fill_slices(it, it.mask_values[0], seed, is_whole_vector=True)
    else:
        _fill_slices(it, 0, seed, is_whole_vector=is_largest and it.is_drawn)


def constant_rows(it: Input, seed: int, is_largest: bool) -> None:
    if it.mask_values:
        _fill_slices(it, it.mask_values[1], seed, is_whole_vector=True)
    elif it.is_drawn:
        _fill_slices(it, ROW_CONSTANT, seed, is_whole_vector=is_largest)
    elif it.special_values:  # a batch that is all padding
        middle = float(it.recorded.double().mean())
        it.values.fill_(max(sorted(it.special_values), key=lambda value: abs(value - middle)))


def masked_row(it: Input, seed: int, is_largest: bool) -> None:
    """Mask only the first row. After a later one, a running mean is -inf or NaN by sum order."""
    if _may_hold_scores(it, is_largest):
        it.values[: it.row_length] = -math.inf


def left_masked_rows(it: Input, seed: int, is_largest: bool) -> None:
    """Mask all but the end of the first row along each axis, so that any first tile is empty.

    Either of a mask's values may be the one that hides, so its last rows get the opposite.
    """
    if it.mask_values:
        for corner, (most, end) in ((-1, it.mask_values[::-1]), (0, it.mask_values)):
            for row in _rows_through(it, corner):
                row[-1].fill_(end)
                row[:-1].fill_(most)
    elif _may_hold_scores(it, is_largest):
        for row in _rows_through(it, 0):
            row[:-1].fill_(-math.inf)


def padded_rows(it: Input, seed: int, is_largest: bool) -> None:
    """Pad single rows, since a deep model's norms magnify the rounding of a constant sample."""
    rows = it.values[: len(it.values) // it.row_length * it.row_length].view(-1, it.row_length)
    if len(rows) > 1 and (it.is_drawn or it.mask_values):
        index = random.Random(seed).randrange(len(rows))
        for offset, value in enumerate(it.mask_values or (0,), bool(it.mask_values)):
            rows[(index + offset) % len(rows)] = value


def keep_zero_rows(weight: Input) -> None:
    """Keep an embedding's padding row at zero, as training does."""
    recorded = weight.shaped(weight.recorded)
    if recorded.ndim == 2 and not (is_zero := (recorded == 0).all(1, keepdim=True)).all():
        weight.shaped().masked_fill_(is_zero, 0)


def _may_hold_scores(it: Input, is_largest: bool) -> bool:
    """Spare a small vector, such as a bias, whose -inf would reach every row."""
    return it.is_drawn and not it.mask_values and (is_largest or len(it.values) > it.row_length)


def _rows_through(it: Input, corner: int) -> list[Tensor]:
    """Return the row along each axis that holds the first element, or for -1 the last."""
    shaped = it.shaped().squeeze()
    others = (corner,) * (shaped.ndim - 1)
    return [shaped.movedim(axis, -1)[others] for axis in range(shaped.ndim)]


def _fill_slices(it: Input, value: float, seed: int, *, is_whole_vector: bool) -> None:
    """Fill one slice across each axis, so that a reduction along any of them meets such a row.

    Axes of one size get the same slice in every input, as padding does. A mask gets the next
    one, so that what it hides is not zero already.
    """
    shaped = it.shaped().squeeze()
    if shaped.ndim <= 1 and is_whole_vector:
        shaped.fill_(value)
    for axis, size in enumerate(shaped.shape):
        index = random.Random(seed + size).randrange(size) + bool(it.mask_values)
        shaped.select(axis, index % size).fill_(value)

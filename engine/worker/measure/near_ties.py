"""Finds the masks, indices and infinities that rounding decides. docs/gates.md derives this."""

import itertools
from collections.abc import Collection, Iterator
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kernelopt.engine.gates import tolerances
from kernelopt.engine.worker.measure import compare


@runtime_checkable
class ShiftsInputs(Protocol):
    """This is a subject whose float64 reference can also run on inputs that are slightly off."""

    reduction_length: int
    passed_types: Collection[str]  # what its launches round to before they choose

    def shifted_reference(self, share: float, seed: int) -> dict[str, Tensor]:
        """Return the outputs when each input has moved by up to that share of itself."""


def shift(values: Tensor, share: float, generator: torch.Generator) -> None:
    """Move each value at random, by up to that share of itself. An infinity stays one."""
    values.mul_(torch.empty_like(values).uniform_(-1, 1, generator=generator).mul_(share).add_(1))


def settle(subject: ShiftsInputs, name: str, b: Tensor, c: Tensor, r: Tensor) -> Tensor | None:
    """Return float64's output with the candidate's choices, if all that differ are near ties."""
    is_open = (c != b) & (c != r)
    shifts = list_shifts(_choose_share(subject, is_open, b != r))
    while is_open.any():
        seed, share = next(shifts, (0, 0.0))
        if not share:
            return None
        is_reached = is_open & (subject.shifted_reference(share, seed)[name] == c)
        if is_reached.any():  # an exact tie gives way to any shift, and has only one right answer
            barely = subject.shifted_reference(share * tolerances.EXACT_TIE_SCALE, seed)[name]
            is_open &= ~(is_reached & (barely == r))
    return r.where(c == b, c)


def settle_infinities(
    subject: ShiftsInputs, name: str, b: Tensor, c: Tensor, r: Tensor
) -> Tensor | None:
    """Return the candidate's output with the baseline's NaNs and infinities, if ties explain them.

    An infinity times a value that is within rounding of zero may be NaN, or either infinity.
    """
    places = _differ_in_kind(b, c, r)
    if not places.any():
        return None
    share = _choose_share(subject, places, _differ_in_kind(b, r))
    is_tie = torch.zeros_like(b[places], dtype=torch.bool)
    for seed in range(tolerances.NEAR_TIE_PATTERNS):
        sides = (subject.shifted_reference(it, seed)[name][places] for it in (share, -share))
        is_tie |= _differ_in_kind(*sides)
        if is_tie.all():
            return b.where(places, c)
    return None


def _differ_in_kind(b: Tensor, c: Tensor, r: Tensor | None = None) -> Tensor:
    """Return the `non-finite` rule's mismatches at which neither value is finite."""
    mended = b if r is None else compare.mend_nans(b, c, r)
    return compare.find_non_finite_mismatches(mended, c) & ~(b.isfinite() | c.isfinite())


def _choose_share(subject: ShiftsInputs, flips: Tensor, baseline_flips: Tensor) -> float:
    """Return how far the inputs may shift to explain these flips."""
    # A 16-bit shift reaches far, so it counts only as often as such rounding flips the baseline.
    is_rare = int(flips.sum()) <= tolerances.max_flips_in_set(int(baseline_flips.sum()))
    slack = tolerances.summation_slack(subject.reduction_length)
    return find_rounding(subject.passed_types if is_rare else (), slack)


def list_shifts(share: float) -> Iterator[tuple[int, float]]:
    """Return the seed and the share of each random shift, and of its opposite."""
    return itertools.product(range(tolerances.NEAR_TIE_PATTERNS), (share, -share))


def find_rounding(dtypes: Collection[str], slack: float) -> float:
    """Return the relative error that the `element` rule grants the narrowest of these, or fp32."""
    floats = tolerances.FLOORS.keys() & {"float32", *dtypes}
    return tolerances.ELEMENT_FACTOR * max(tolerances.floor(it, slack) for it in floats)

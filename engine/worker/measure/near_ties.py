"""Finds the elements of a mask or an index that rounding decides. docs/gates.md derives this."""

import itertools
from collections.abc import Collection, Iterator
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kernelopt.engine.gates import tolerances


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
    # A 16-bit shift reaches far, so it counts only as often as such rounding flips the baseline.
    is_rare = int(is_open.sum()) <= tolerances.max_flips_in_set(int((b != r).sum()))
    slack = tolerances.summation_slack(subject.reduction_length)
    shifts = list_shifts(find_rounding(subject.passed_types if is_rare else (), slack))
    while is_open.any():
        seed, share = next(shifts, (0, 0.0))
        if not share:
            return None
        is_reached = is_open & (subject.shifted_reference(share, seed)[name] == c)
        if is_reached.any():  # an exact tie gives way to any shift, and has only one right answer
            barely = subject.shifted_reference(share * tolerances.EXACT_TIE_SCALE, seed)[name]
            is_open &= ~(is_reached & (barely == r))
    return r.where(c == b, c)


def list_shifts(share: float) -> Iterator[tuple[int, float]]:
    """Return the seed and the share of each random shift, and of its opposite."""
    return itertools.product(range(tolerances.NEAR_TIE_PATTERNS), (share, -share))


def find_rounding(dtypes: Collection[str], slack: float) -> float:
    """Return the relative error that the `element` rule grants the narrowest of these, or fp32."""
    floats = tolerances.FLOORS.keys() & {"float32", *dtypes}
    return tolerances.ELEMENT_FACTOR * max(tolerances.floor(it, slack) for it in floats)

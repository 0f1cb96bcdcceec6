"""Finds the elements of a mask or an index that rounding decides. docs/gates.md derives this."""

import itertools
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kernelopt.engine.gates import tolerances


@runtime_checkable
class ShiftsInputs(Protocol):
    """This is a subject whose float64 reference can also run on inputs that are slightly off."""

    def shifted_reference(self, scale: float, seed: int) -> dict[str, Tensor]:
        """Return the outputs when each input has moved by `scale` times the rounding allowed."""


def shift(values: Tensor, share: float, generator: torch.Generator) -> None:
    """Move each value at random, by up to that share of itself."""
    moves = torch.empty_like(values).uniform_(-1, 1, generator=generator)
    values.addcmul_(values, moves, value=share)


def settle(subject: ShiftsInputs, name: str, b: Tensor, c: Tensor, r: Tensor) -> Tensor | None:
    """Return float64's output with the candidate's choices, if all that differ are near ties."""
    is_open = (c != b) & (c != r)
    shifts = itertools.product(range(tolerances.NEAR_TIE_PATTERNS), (1.0, -1.0))
    while is_open.any():
        seed, sign = next(shifts, (0, 0.0))
        if not sign:
            return None
        is_reached = is_open & (subject.shifted_reference(sign, seed)[name] == c)
        if is_reached.any():  # an exact tie gives way to any shift, and has only one right answer
            barely = subject.shifted_reference(sign * tolerances.EXACT_TIE_SCALE, seed)[name]
            is_open &= ~(is_reached & (barely == r))
    return r.where(c == b, c)

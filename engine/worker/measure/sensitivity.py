"""Finds the elements of an output that magnify rounding. docs/gates.md derives this."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelopt.engine.core.measurements import Errors
from kernelopt.engine.gates import tolerances
from kernelopt.engine.worker.measure import near_ties


def measure_movements(
    subject: near_ties.ShiftsInputs, name: str, r: Tensor, errors: Errors, slack: float
) -> Iterator[Tensor]:
    """Yield how far shifted inputs have moved each element of `r`, after each further shift.

    No movement counts for more than the baseline's largest error, since a step moves by its whole
    height under any shift.
    """
    if errors.worst_error > tolerances.ELEMENT_FACTOR * errors.baseline_max:
        return
    # A library that may use TF32 need not do so, and its own error tells.
    seen = tolerances.ELEMENT_FACTOR * errors.baseline_rms / (errors.reference_rms or 1.0)
    fine, coarse = (near_ties.find_rounding(it, slack) for it in ((), subject.passed_types))
    movement = torch.zeros_like(r, dtype=torch.float32)
    for seed, share in near_ties.list_shifts(min(max(fine, seen), coarse)):
        moved = subject.shifted_reference(share, seed)[name].sub_(r).abs_().nan_to_num_(0, 0)
        torch.maximum(movement, moved.clamp_(max=errors.baseline_max).float(), out=movement)
        del moved
        yield movement

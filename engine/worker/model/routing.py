"""Lets every run of a model choose the same experts, so that only its arithmetic is compared.

Where two scores nearly tie, rounding decides which of them a top-k picks, and the output jumps.
So the first run's choices are given to the later ones, and the scores become outputs. A top-k is
a library call, and chooses rightly from any scores that pass the numeric rule.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.measure.examine import Outputs
from kernelopt.engine.worker.system import device

Part = tuple[Fraction, Fraction]  # where some rows start and end, as shares of the batch
WHOLE_BATCH = (Fraction(0), Fraction(1))


@dataclass(frozen=True)
class _Choice:
    options: tuple[object, ...]
    scores: Tensor
    indices: Tensor
    dtype: torch.dtype  # in which its scores are judged


class Routing:
    """This records the top-k choices of one run, and pins later runs to them."""

    def __init__(self, dtype: torch.dtype) -> None:
        """Take the model's narrowest float type, whose rounding even fp32 scores carry."""
        self._dtype = dtype
        self._choices: list[_Choice] | None = None

    def forget(self) -> None:
        """Let the next run choose."""
        self._choices = None

    @contextlib.contextmanager
    def pin(self, part: Part = WHOLE_BATCH) -> Iterator[Outputs]:
        """Run the block with the recorded choices. What it yields then holds the block's scores."""
        is_first, choices = self._choices is None, self._choices or []
        outputs: Outputs = {}
        nearest: dict[str, float] = {}

        def topk(scores: Tensor, k: int, dim: int = -1, *flags: bool) -> tuple[Tensor, Tensor]:
            result = scores.new_empty(0), scores.new_empty(0, dtype=torch.int64)
            values, indices = torch.topk(scores, k, dim, *flags, out=result)
            if not scores.is_floating_point() or not scores.ndim:
                return values, indices
            options = (k, dim % scores.ndim, *flags)
            if is_first:
                dtype = self._choose_dtype(values)
                choices.append(_Choice(options, scores.clone(), indices.clone(), dtype))
            # The compiler reorders and merges calls, so each is known by its scores.
            kin: dict[float, Tensor] = {}
            for at, choice in enumerate(choices):
                rows = slice(*(int(share * len(choice.scores)) for share in part))
                if (choice.options, choice.scores[rows].shape) == (options, scores.shape):
                    name, distance = f"top-k scores[{at}]", _measure(scores, choice.scores[rows])
                    kin.setdefault(distance, choice.indices[rows])
                    if distance <= nearest.get(name, math.inf):
                        nearest[name], outputs[name] = distance, _copy(scores, choice.dtype)
            if is_first or not kin:
                return values, indices
            return scores.gather(dim, kin[min(kin)]), kin[min(kin)].clone()

        with compat.override_operator("topk", topk, device.current().type.upper()):
            yield outputs
        self._choices = choices

    def _choose_dtype(self, chosen: Tensor) -> torch.dtype:
        """Return the narrowest type, unless the chosen scores would all look alike as its Inf."""
        dtype = min(chosen.dtype, self._dtype, key=lambda it: it.itemsize)
        overflows = (chosen.isfinite() & chosen.to(dtype).isinf()).any()
        return torch.bfloat16 if overflows else dtype


def _copy(scores: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = scores.dtype if scores.dtype == torch.float64 else dtype
    return scores.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _measure(left: Tensor, right: Tensor) -> float:
    """Return how far apart two tensors of scores are, where both are finite."""
    return float((left.double() - right).abs_().nan_to_num_(0, 0).sum())

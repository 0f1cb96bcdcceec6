"""Holds one input of a region, a model or a call: its fenced memory, and what its values mean."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.system.memory import Fenced, flat, in_memory_order

DRAWN_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MASK_SAMPLE = 1 << 12
MAX_MASKED_SCORE = -1e3

# Offsets stay in order. Bounded ones also keep their longest segment, which an argument may give.
Role = Literal["input", "offsets", "bounded offsets", "weight", "variance", "fixed"]


def infer_role(tensor: Tensor) -> Role:
    """Take ascending integers for offsets, which must stay in order, unlike masks or positions."""
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return "input"
    steps = torch.atleast_1d(tensor.squeeze()).diff()
    is_plain = tensor.max() <= 1 or (steps == 0).all() or (steps == 1).all()
    return "offsets" if (steps >= 0).all() and not is_plain else "input"


class Input:
    """An input is a fenced copy of one storage. Tensors that shared the storage share the copy."""

    def __init__(self, name: str, original: Tensor, role: Role = "input") -> None:
        self.name, self.role = name, role
        self._layout = (original.shape, original.stride(), original.storage_offset())
        self.recorded = flat(original.untyped_storage(), original.dtype)
        self.fenced = Fenced(self.recorded.nbytes)
        self.values = self.fenced.flat(original.dtype)
        self.values.copy_(self.recorded)
        self.special_values: set[float] = set()  # those that the baseline treats apart
        self.may_be_degenerate = True  # False where a bad index would trip an assertion

    def shaped(self, values: Tensor | None = None) -> Tensor:
        return (self.values if values is None else values).as_strided(*self._layout)

    @property
    def is_drawn(self) -> bool:
        return self.values.dtype in DRAWN_TYPES and self.values.numel() > 0

    @property
    def is_integer(self) -> bool:
        return self.values.dtype in INTEGER_TYPES and self.values.numel() > 0

    @property
    def is_sorted(self) -> bool:
        return self.role in ("offsets", "bounded offsets")

    @property
    def is_argument(self) -> bool:
        return self.role == "input" or self.is_sorted

    @cached_property
    def mask_values(self) -> tuple[float, float] | None:
        """These are a mask's two values: 0 and 1, or a masked score and 0. Others have None."""
        if self.is_sorted:
            return None
        if self.values.dtype == torch.bool:
            return False, True
        if not (self.is_drawn or self.is_integer) or len(self.recorded[:MASK_SAMPLE].unique()) > 2:
            return None
        low, high = (bound.item() for bound in self.recorded.aminmax())
        is_mask = (low in (0, 1) and high == 1) or (low <= MAX_MASKED_SCORE and high == 0)
        if not is_mask or not ((self.recorded == low) | (self.recorded == high)).all():
            return None
        return min(low, 0), high

    @property
    def row_length(self) -> int:
        lengths = [length for length in in_memory_order(self.shaped()).shape if length > 1]
        return lengths[-1] if lengths else 1


def check_canaries(inputs: Iterable[Input], writer: str = "it") -> None:
    for it in inputs:
        if not it.fenced.is_intact:
            raise ViolationError("bounds", f"{writer} writes outside {it.name}")

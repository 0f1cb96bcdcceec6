"""Runs a model's own code in float64, as the reference of gates 2 and 3."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from kernelopt.engine.worker.compat import tree_map_only

NARROW_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Float64Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def _wide_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Widen on use, since a model may hold a tensor in an attribute, closure or global."""
        if (dtype := wide_type(tensor.dtype)) == tensor.dtype:
            return tensor
        if tensor not in self._copies:  # one copy, so that an update in place lasts
            self._copies[tensor] = tensor.to(dtype)
        return self._copies[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            # A checkpointed block runs again in there. Given edges, it does not come back here.
            with self:
                outputs, inputs = (tuple(map(get_gradient_edge, tensors)) for tensors in args)
                return func(outputs, inputs, **(kwargs or {}))
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        if getattr(func, "__name__", "") in ("_grouped_mm", "grouped_mm"):
            func = _multiply_groups
        if func is not torch.Tensor.view:  # there a dtype names the bits, not a precision
            args, kwargs = tree_map_only(torch.dtype, wide_type, (args, kwargs))
        is_bit_cast = func is torch.Tensor.view and any(isinstance(a, torch.dtype) for a in args)
        if not is_bit_cast:
            args, kwargs = tree_map_only(torch.Tensor, self._wide_copy, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _multiply_groups(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Compute torch's grouped matmul, which has no float64 kernel, one group at a time."""
    if bias is not None:
        raise TypeError("a grouped matmul with a bias has no float64 form")
    if offs is None:
        return left @ right
    spans = [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, span] @ right[span] for span in spans])
    if left.ndim == 2:  # what lies past the last group is unspecified
        rows = torch.cat([left[span] @ each for span, each in zip(spans, right, strict=True)])
        return torch.nn.functional.pad(rows, (0, 0, 0, len(left) - len(rows)))
    columns = torch.cat([each @ right[:, span] for each, span in zip(left, spans, strict=True)], 1)
    return torch.nn.functional.pad(columns, (0, right.shape[1] - columns.shape[1]))


def wide_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype in NARROW_TYPES else dtype


@contextlib.contextmanager
def use_float64() -> Iterator[None]:
    """Make a model's own casts, new tensors and held tensors float64 too."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64Mode():
            yield
    finally:
        torch.set_default_dtype(default)

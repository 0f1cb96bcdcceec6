"""Holds the arguments of one call, with the grad and autocast modes that torch was in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.worker.measure import compare
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.tensors import describe_shapes, named_state, named_tensors


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # the names of the first positional arguments
    has_grad: bool
    autocast: torch.dtype | None

    @staticmethod
    def capture(
        args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...] = ()
    ) -> "Arguments":
        kind = device.current().type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return Arguments(args, kwargs, names, torch.is_grad_enabled(), autocast)

    @staticmethod
    def from_frame(frame: FrameType) -> "Arguments":
        """Read a function's arguments from its frame, which must have been entered just now."""
        names, rest, keywords, values = inspect.getargvalues(frame)
        count = frame.f_code.co_argcount
        args = (*(values[name] for name in names[:count]), *(values[rest] if rest else ()))
        kwargs = {name: values[name] for name in names[count:]}
        kwargs |= values[keywords] if keywords else {}
        return Arguments.capture(args, kwargs, tuple(names[:count]))

    def tensors(self) -> dict[str, Tensor]:
        names = (*self.names, *(f"argument {i}" for i in range(len(self.names), len(self.args))))
        named = {**dict(zip(names, self.args, strict=True)), **self.kwargs}
        found = (named_tensors(name, _expose_tensors(value)) for name, value in named.items())
        return dict(pair for pairs in found for pair in pairs)

    def __str__(self) -> str:
        return describe_shapes(self.tensors().values())

    def call(self, function: Callable[..., Any]) -> Any:
        """Call `function`. Grad mode is not restored, so that no timed call pays for that."""
        if torch.is_grad_enabled() != self.has_grad:
            torch.set_grad_enabled(self.has_grad)
        if self.autocast is None:
            return function(*self.args, **self.kwargs)
        with torch.autocast(device.current().type, self.autocast):
            return function(*self.args, **self.kwargs)


def _expose_tensors(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return named_state(value)
    if isinstance(value, torch.autograd.function.FunctionCtx):
        return {**vars(value), "saved_tensors": value.saved_tensors}  # type: ignore[attr-defined]
    return value


def sample_outputs(result: object) -> dict[str, Tensor]:
    """Sample enough of a result to tell whether a replay gives it again."""
    tensors = named_tensors("output", result)
    return {name: compare.sample(t).cpu() for name, t in tensors if t.dtype in _SAMPLED}


_SAMPLED = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)

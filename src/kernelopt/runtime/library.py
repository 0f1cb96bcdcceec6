"""Guards and makes the cuBLAS, cuDNN and attention calls that entries take over."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from .windows import Library


def call_library(
    call: dict[str, Any], operands: Sequence[torch.Tensor], **out: Any
) -> Any:
    function = operator.attrgetter(call["function"])(torch)
    result = function(*operands, *call["arguments"], **call["keywords"], **out)
    return result[0] if isinstance(result, tuple) else result


def allows_tf32(function: str, tensor: torch.Tensor) -> bool:
    backends: Any = torch.backends
    flags = backends.cudnn.conv if function == "convolution" else backends.cuda.matmul
    return (
        tensor.is_cuda
        and tensor.dtype == torch.float32
        and flags.fp32_precision == "tf32"
    )


def is_as_verified(
    call: dict[str, Any], tensors: Sequence[Any], device: torch.device
) -> bool:
    """What a wrapper's source does not say of a library call."""
    for view, tensor in zip((*call["operands"], call["result"]), tensors, strict=True):
        found = [list(tensor.shape), tensor.dtype, tensor.device.type]
        if found != [view["shape"], getattr(torch, view["dtype"]), device.type]:
            return False
        strides = zip(view["shape"], view["stride"], tensor.stride(), strict=True)
        is_misaligned = view["is_aligned"] and tensor.data_ptr() % 16
        if is_misaligned or any(size > 1 and old != new for size, old, new in strides):
            return False
    return bool(call["allows_tf32"] == allows_tf32(call["function"], tensors[0]))


class Fallback:
    """This makes the library's own call, where no replacement fits."""

    def __init__(self, library: Library) -> None:
        self.call, self.allocates = library.call, bool(library.allocation)

    def run(self, *tensors: torch.Tensor, stream: int) -> None:
        *operands, result = tensors
        if self.allocates:
            result.copy_(call_library(self.call, operands))
        else:
            call_library(self.call, operands, out=result)

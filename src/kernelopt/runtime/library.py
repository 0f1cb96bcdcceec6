"""Guards and makes the cuBLAS, cuDNN and attention calls that entries take over."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .windows import Library


def call_library(
    call: dict[str, Any], operands: Sequence[torch.Tensor], **out: Any
) -> Any:
    function = operator.attrgetter(call["function"])(torch)
    result = function(*operands, *call["arguments"], **call["keywords"], **out)
    return first_of(result)


def first_of(result: Any) -> Any:
    """Return the first tensor that a call gave. A gradient that it skipped is None."""
    results = result if isinstance(result, tuple) else [result]
    return next(each for each in results if each is not None)


def allocate_result(like: torch.Tensor, shape: Any, stride: Any) -> Any:
    """Allocate a call's result. On a GPU, Inductor's way is several times faster."""
    if like.is_cuda:
        guards: Any = torch._C._dynamo.guards
        return guards._empty_strided_cuda(shape, stride, like.dtype)
    return like.new_empty_strided(shape, stride)


def allows_tf32(function: str, tensor: torch.Tensor) -> bool:
    backends: Any = torch.backends
    flags = backends.cudnn.conv if "convolution" in function else backends.cuda.matmul
    return (
        tensor.is_cuda
        and tensor.dtype == torch.float32
        and flags.fp32_precision == "tf32"
    )


def make_guard(
    entry: dict[str, Any], device: torch.device
) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Return a test of what a wrapper's source does not say of a call's tensors.

    Those that the entry lists as `batched` must have the result's first dimension,
    which the entry's sizes keep within range.
    """
    call, is_cuda = entry["library"], device.type == "cuda"
    views = [
        (
            at in entry.get("batched", ()),
            tuple(view["shape"]),
            tuple(view["stride"]),
            getattr(torch, view["dtype"]),
            view["is_aligned"],
        )
        for at, view in enumerate((*call["operands"], call["result"]))
    ]

    def is_as_verified(tensors: Sequence[torch.Tensor]) -> bool:
        batch = tensors[-1].shape[0]
        for tensor, view in zip(tensors, views, strict=True):
            is_batched, shape, stride, dtype, is_aligned = view
            if (
                tensor.shape != ((batch, *shape[1:]) if is_batched else shape)
                or tensor.dtype != dtype
                or tensor.is_cuda != is_cuda
                or (is_aligned and tensor.data_ptr() % 16)
                or (tensor.stride() != stride and not _walks_alike(tensor, stride))
            ):
                return False
        return bool(call["allows_tf32"] == allows_tf32(call["function"], tensors[0]))

    return is_as_verified


def _walks_alike(tensor: torch.Tensor, stride: Sequence[int]) -> bool:
    """Tell whether the strides differ only in dimensions of one element."""
    strides = zip(tensor.shape, tensor.stride(), stride, strict=True)
    return all(size <= 1 or new == old for size, new, old in strides)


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

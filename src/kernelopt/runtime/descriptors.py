"""Launches kernels that read or write through TMA descriptors.

The descriptors are made on the host and passed by value. So they need no allocator of
Triton's, and a CUDA graph keeps its own copy of each.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class _Memory(NamedTuple):
    """This is all that a descriptor asks of a tensor, and it keeps none alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def describe_tensor(buffer: Any, kind: str, rows: int, length: int) -> Any:
    """Describe a dense matrix for a parameter such as `tensordesc<bf16[128, 64]>`."""
    block = [int(size) for size in re.findall(r"\b\d+", kind)]
    return TensorDescriptor(buffer, [rows, length], [length, 1], block)


# Triton takes longer to check a descriptor than to launch, and addresses soon repeat.
@functools.lru_cache(maxsize=8192)
def describe_address(address: int, kind: str, rows: int, length: int) -> Any:
    dtype = DTYPES[re.split(r"\W", kind)[1]]
    return describe_tensor(_Memory(address, dtype), kind, rows, length)


def load(
    compiled: Any, function: Any, step: dict[str, Any], device: torch.device
) -> Callable[..., None]:
    """Call Triton's launcher as Inductor does, whose own knows no descriptors."""
    # It takes the constants too, at the end.
    constants = [
        step["constants"][n] for n in function.arg_names if n in step["constants"]
    ]
    with torch.cuda.device(device):
        compiled._init_handles()
    run, setup = compiled.run, (compiled.packed_metadata, None, None, None)

    def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        run(x, y, z, stream, compiled.function, *setup, *arguments, *constants)

    return launch

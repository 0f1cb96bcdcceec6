"""Launches kernels that read or write through TMA descriptors.

The descriptors are made on the host and passed by value. So they need no allocator of
Triton's, and a CUDA graph keeps its own copy of each.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.tools.tensor_descriptor import TensorDescriptor

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# A kernel takes a descriptor as a tensor map, two sizes and two strides.
ENCODED = ["nvTmaDesc", "i32", "i32", "i64", "i64"]
MAX_REMEMBERED = 512  # for one parameter, which every layer of a model may share


def describe(kind: str, buffer: Any, rows: int, length: int) -> Any:
    """Describe a dense matrix for a parameter such as `tensordesc<bf16[128, 64]>`."""
    block = [int(size) for size in re.findall(r"\b\d+", kind)]
    return TensorDescriptor(buffer, [rows, length], [length, 1], block)


def _make_encoder(kind: str, layout: Any) -> Callable[[Any], Any]:
    """Return a function from a matrix's address and sizes to the launcher's arguments.

    Triton would encode a tensor map at every launch, though addresses soon repeat.
    """
    dtype = DTYPES[re.split(r"\W", kind)[1]]
    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)

    @functools.lru_cache(MAX_REMEMBERED)
    def encode(matrix: tuple[int, int, int]) -> Any:
        address, *sizes = matrix
        memory = SimpleNamespace(data_ptr=lambda: address, dtype=dtype)
        descriptor = describe(kind, memory, *sizes)
        if not layout:  # the GPU has no TMA, and Triton makes a pointer of it
            return [descriptor]
        return make_tensordesc_arg(descriptor, layout, *unused)

    return encode


def load(
    compiled: Any, step: dict[str, Any], device: torch.device
) -> Callable[..., None]:
    """Use Triton's launcher, since Inductor's knows no descriptors.

    For each of those, the returned function takes `(address, rows, length)`.
    """
    layouts = iter(compiled.metadata.tensordesc_meta or ())
    types, encoders = list[str](), []
    for argument in step["arguments"]:
        kind, is_matrix = argument["type"], argument.get("rows")
        layout = next(layouts, None) if is_matrix else None
        types += ENCODED if layout else [kind]
        encoders.append(_make_encoder(kind, layout) if is_matrix else None)
    # The launcher is built from these two, and is to take the maps as they are.
    compiled.src = SimpleNamespace(signature=dict(enumerate(types)))
    compiled.metadata = compiled.metadata._replace(tensordesc_meta=[])
    with torch.cuda.device(device):
        run = compiled.run
    setup = compiled.packed_metadata, None, None, None

    def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        passed: list[Any] = []
        for encode, argument in zip(encoders, arguments, strict=True):
            passed += encode(argument) if encode else [argument]
        run(x, y, z, stream, compiled.function, *setup, *passed)

    return launch

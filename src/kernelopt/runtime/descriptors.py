"""Launches kernels that read through TMA descriptors."""

from collections.abc import Callable
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


def describe(buffer: torch.Tensor, rows: list[int], block: list[int]) -> Any:
    return TensorDescriptor(buffer, rows, [rows[1], 1], block)


def load(
    compiled: Any, function: Any, step: dict[str, Any], device: torch.device
) -> Callable[..., None]:
    """Use Triton's launcher, since Inductor's knows no descriptors."""
    # It takes the constants too, at the end.
    constants = [
        step["constants"][n] for n in function.arg_names if n in step["constants"]
    ]
    with torch.cuda.device(device):
        compiled._init_handles()

    def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        compiled[x, y, z](*arguments, *constants, stream=stream)

    return launch

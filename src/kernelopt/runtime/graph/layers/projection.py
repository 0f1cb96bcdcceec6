"""Launches the kernels that compute linear layers on one input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..kernels.projection import project_gated, project_shared
from ..operators import operator

MAX_LAYERS = 3
MAX_SKINNY_ROWS = 64  # up to here, reading the weights is what takes time


class Tile(NamedTuple):
    """This is a launch's config. A tile of one row needs no tensor cores."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int = 1
    split_k: int = 1  # above 1, each output is that many partial sums in fp32


def _allocate(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: object,
    tile: Sequence[int],
    gain: object = None,
    eps: float = 0.0,
    activation: str = "",
    is_gated: bool = False,
    residual: object = None,
) -> list[Tensor]:
    shapes = [(*x.shape[:-1], len(it)) for it in weights[: 1 if is_gated else None]]
    if (split_k := Tile(*tile).split_k) > 1:
        return [x.new_empty((split_k, *it), dtype=torch.float32) for it in shapes]
    return [weights[0].new_empty(shape) for shape in shapes]


@operator(_allocate)
def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    tile: Sequence[int],
    gain: Tensor | None = None,
    eps: float = 0.0,
    activation: str = "",
    is_gated: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """Return activation(linear(rms_norm(x))) + residual for each weight.

    If it is gated, return the first layer's activation times the second layer.
    Only one row can have a norm, and partial sums can have nothing after them.
    """
    outputs = _allocate(x, weights, biases, tile, is_gated=is_gated)
    config, depth = Tile(*tile), x.shape[-1]
    rows, widths = x.numel() // depth, [len(weight) for weight in weights]
    x, weights = x.contiguous(), [weight.contiguous() for weight in weights]
    gain, residual = (it if it is None else it.contiguous() for it in (gain, residual))
    settings = {
        "BIASED": sum(1 << at for at, it in enumerate(biases) if it is not None),
        "ACTIVATION": activation,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    # What is never read stands in for a bias or a layer that is missing.
    biases = [weights[0] if it is None else it.contiguous() for it in biases]
    others = triton.cdiv(rows, config.block_m), config.split_k
    if is_gated:
        grid = triton.cdiv(2 * widths[0], config.block_n), *others
        tensors = x, gain, *weights, *biases, *outputs
        project_gated[grid](*tensors, widths[0], rows, depth, eps, **settings)
        return outputs
    grid = sum(triton.cdiv(width, config.block_n) for width in widths), *others
    each = (weights, biases, outputs, widths)
    layers = (it for some in each for it in [*some, *some, *some][:MAX_LAYERS])
    project_shared[grid](x, gain, residual, *layers, rows, depth, eps, **settings)
    return outputs

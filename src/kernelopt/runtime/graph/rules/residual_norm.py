"""Trains a residual sum and its LayerNorm under autocast in one pass each way.

Inductor's backward kernel leaves two sums to torch, and the cast of its result to one
more launch. The linear layer is matched too, since it is what rounds the norm.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .. import operators
from ..conditions import require
from ..kernels.residual_norm import differentiate_rows, normalize_rows
from ..layers.linears import HALVES, list_parameters, read_linear
from ..match import Form, Match
from ..nodes import get_argument, name_of, value_of
from ..shapes import read_number, shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "Under autocast, this residual sum and its LayerNorm take four launches backward: "
    "compute both in one kernel each way."
)
MAX_WIDTH = 4096
MIN_VALUES = 1 << 21  # with fewer, the launches cost more than the bytes
TILE = 1024
PROGRAMS = 512  # backward. It fixes the order of the sums, so no GPU may change it


def match(writes: Writes, node: Node) -> Match | None:
    """Match an fp32 residual plus a 16-bit layer, normed for one more linear layer."""
    layer = read_linear(node)
    if not layer or name_of(norm := layer.input) != "layer_norm":
        return None
    total = get_argument(norm, 0, "input")
    if name_of(total) != "add" or not value_of(total).requires_grad:
        return None
    is_plain = len(total.args) == len(total.all_input_nodes) == 2 and not total.kwargs
    require(is_plain, "its sum is scaled")
    branch, residual = sorted(total.args, key=lambda it: _type_of(it) == torch.float32)
    gain, shift = get_argument(norm, 2, "weight"), get_argument(norm, 3, "bias")
    dtype, shape = _type_of(node), shape_of(total)
    is_mixed = {*map(_type_of, (residual, gain, shift))} == {torch.float32}
    require(is_mixed and _type_of(branch) == dtype in HALVES, "it has other types")
    require(shape_of(residual) == shape_of(branch) == shape, "its sum broadcasts")
    require(shape_of(gain) == shape[-1:], "its norm is over several axes")
    require(isinstance(shape[-1], int) and shape[-1] <= MAX_WIDTH, "its rows are long")
    require(read_number(value_of(total).numel()) >= MIN_VALUES, "it is small")
    require(len(norm.users) == 1 < len(total.users), "it is no pre-norm block")
    require(_is_stored(branch), "its branch is fused with the sum")
    require(operators.can_launch(node), "Triton does not run on its device")
    require_reverse_mode(writes, node)
    eps = float(read_number(get_argument(norm, 4, "eps", 1e-5)))

    def compute(*inputs: Any) -> Any:
        summed, normed = add_and_norm(*inputs[:4], eps)
        return summed, functional.linear(normed, *(it.to(dtype) for it in inputs[4:]))

    inputs = [residual, branch, gain, shift, *list_parameters([layer])]
    return Match(
        *(total, [total, norm, node], inputs, [Form("fused", CHANGE, compute)], [eps]),
        later_outputs=[node],
        changes_library_calls=False,
    )


def _type_of(argument: object) -> Any:
    return getattr(value_of(argument), "dtype", None)


def _is_stored(branch: Any) -> bool:
    """Tell whether a linear layer wrote it, with at most an idle dropout since."""
    if name_of(branch) == "dropout" and get_argument(branch, 1, "p") == 0:
        return _is_stored(get_argument(branch, 0, "input"))
    return name_of(branch) == "linear"


@operators.traced_operator
def add_and_norm(
    residual: Tensor, branch: Tensor, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the sum in fp32, and its norm in the branch's type."""
    total, normed = operators.apply(_AddAndNorm, residual, branch, gain, shift, eps)
    return total, normed


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor, *norm: Any) -> Any:
        total, normed, moments = normalize_sum(residual, branch, *norm)
        ctx.save_for_backward(total, moments, norm[0])
        return total, normed

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        *to_inputs, partials = differentiate_sum(*upstream, *ctx.saved_tensors)
        return *to_inputs, partials[:, 0].sum(0), partials[:, 1].sum(0), None


def _allocate_outputs(residual: Tensor, branch: Tensor, *norm: Any) -> Any:
    total, normed = (it.new_empty(it.shape) for it in (residual, branch))
    return total, normed, residual.new_empty((*residual.shape[:-1], 2))


def _allocate_gradients(
    from_residual: Tensor, from_norm: Tensor, *saved: Tensor
) -> Any:
    to_residual, to_branch = (
        it.new_empty(it.shape) for it in (from_residual, from_norm)
    )
    return (
        to_residual,
        to_branch,
        to_residual.new_empty(PROGRAMS, 2, to_residual.shape[-1]),
    )


def _choose_tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    warps = 4 if block < MAX_WIDTH else 8
    return {"ROWS": max(1, TILE // block), "BLOCK": block, "num_warps": warps}


@operators.operator(_allocate_outputs)
def normalize_sum(
    residual: Tensor, branch: Tensor, gain: Tensor, shift: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sum, its norm, and each row's mean and reciprocal deviation."""
    total, normed, moments = _allocate_outputs(residual, branch)
    count, width = moments.numel() // 2, total.shape[-1]
    inputs = (it.contiguous() for it in (residual, branch, gain, shift))
    tile = _choose_tile(width)
    normalize_rows[(triton.cdiv(count, tile["ROWS"]),)](
        *inputs, total, normed, moments, count, width, eps, **tile
    )
    return total, normed, moments


@operators.operator(_allocate_gradients)
def differentiate_sum(
    from_residual: Tensor,
    from_norm: Tensor,
    total: Tensor,
    moments: Tensor,
    gain: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two terms' gradients, and parts of the gain's and the shift's."""
    to_residual, to_branch, partials = _allocate_gradients(from_residual, from_norm)
    count, width = moments.numel() // 2, total.shape[-1]
    inputs = (
        it.contiguous() for it in (from_residual, from_norm, total, moments, gain)
    )
    differentiate_rows[(PROGRAMS,)](
        *(*inputs, to_residual, to_branch, partials, count, width),
        **_choose_tile(width),
        STAGES=3,
    )
    return to_residual, to_branch, partials

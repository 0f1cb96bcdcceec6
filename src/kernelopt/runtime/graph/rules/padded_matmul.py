"""Pads a matmul's weight with zeros, since cuBLAS is slow on unaligned rows.

Inductor pads each matmul on its own, if its own timing says so, and copies the output's
gradient for both matmuls of the backward pass. Here those share one padded gradient,
which the kernel that computes it can write at once.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from ..conditions import require
from ..match import Form, Match
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..operators import apply, traced_operator
from ..shapes import read_number, shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "This matmul's weight is {} by {}, which rules out the fast kernels: "
    "pad it with zeros to {} by {}"
)
ALIGNMENT = 8  # elements in the 16 bytes to which the fast kernels need rows aligned
MULTIPLE = 64  # elements in a cache line
MIN_SIZE = 128  # with fewer rows or features, the copies cost more than they save


def match(writes: Writes, node: Node) -> Match | None:
    """Match a 16-bit linear layer with an unaligned number of inputs or outputs."""
    if not (operands := _read_operands(node)):
        return None
    x, weight, *bias = operands
    is_transposed = name_of(node) != "linear"
    sizes = shape_of(weight)[:: -1 if is_transposed else 1]
    if len(sizes) != 2 or not all(isinstance(size, int) for size in sizes):
        return None
    extra = [-size % MULTIPLE if size % ALIGNMENT else 0 for size in sizes]
    dtype = value_of(node).dtype
    if not any(extra) or dtype not in (torch.bfloat16, torch.float16):
        return None
    require(is_tensor(x), "its input is not an ordinary tensor")
    require(all(shape_of(it) == sizes[:1] for it in bias), "its bias is no vector")
    rows = math.prod(map(read_number, value_of(x).shape[:-1]))
    require(min(rows, *sizes) >= MIN_SIZE, "it is too small to pad")
    is_column_major = read_number(value_of(weight).stride(0)) == 1
    layout = (is_transposed, is_column_major)
    change = CHANGE.format(*sizes, *map(sum, zip(sizes, extra, strict=True)))
    compute = functools.partial(_compute, dtype, sizes[0], extra, layout)
    forms = [Form("padded", f"{change}.", compute)]
    # A padded result has to be copied only where it leaves the graph.
    is_returned = any(user.op == "output" for user in node.users)
    last = writes.nodes[-1]
    changes = any(writes.find_between(it, node, last) for it in (node, x, weight))
    if is_returned and not extra[1] and not changes and value_of(node).requires_grad:
        require_reverse_mode(writes, node)
        compute = functools.partial(_compute_plainly, dtype, extra[0], is_transposed)
        forms.append(
            Form("padded-backward", f"{change} in the backward pass.", compute)
        )
    parameters = [*layout, *map(bool, extra), is_returned]
    return Match(node, [node], operands, forms, parameters, is_stored=is_returned)


def _read_operands(node: Node) -> list[Any]:
    """Return the input, the weight and any bias, if the node multiplies them."""
    name = name_of(node)
    if name == "linear":
        names = enumerate(("input", "weight", "bias"))
        return [it for at, key in names if (it := get_argument(node, at, key))]
    if node.kwargs or (name, len(node.args)) not in (
        *(("addmm", 3), ("matmul", 2), ("mm", 2)),
    ):
        return []
    return [*node.args[-2:], *node.args[:-2]]


def _compute(
    dtype: torch.dtype,
    outputs: int,
    extra: list[int],
    layout: tuple[bool, bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """The casts are autocast's. They come first, so that only 16 bits are copied."""
    (more_outputs, more_inputs), (is_transposed, is_column_major) = extra, layout
    x, weight = x.to(dtype), weight.to(dtype)
    weight = weight.t() if is_transposed else weight
    if is_transposed == is_column_major:
        weight = functional.pad(weight, (0, more_inputs, 0, more_outputs))
    else:  # padded as it lies in memory
        weight = functional.pad(weight.t(), (0, more_outputs, 0, more_inputs)).t()
    if more_inputs:
        x = functional.pad(x, (0, more_inputs))
    if bias is not None:
        bias = functional.pad(bias.to(dtype), (0, more_outputs))
    return functional.linear(x, weight, bias).narrow(-1, 0, outputs)


def _compute_plainly(
    dtype: torch.dtype,
    more_outputs: int,
    is_transposed: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Any:
    weight = weight.t() if is_transposed else weight
    return multiply_plainly(x.to(dtype), weight.to(dtype), bias, more_outputs)


@traced_operator
def multiply_plainly(
    x: Tensor, weight: Tensor, bias: Tensor | None, more_outputs: int
) -> Tensor:
    """Apply a linear layer, whose backward pass alone has further outputs."""
    bias = None if bias is None else bias.to(x.dtype)
    return apply(_PaddedBackward, x, weight, bias, more_outputs)


class _PaddedBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, more_outputs: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.more_outputs = more_outputs
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (x, weight), more = ctx.saved_tensors, ctx.more_outputs
        rows = functional.pad(upstream.flatten(0, -2), (0, more))
        of_x = (rows @ functional.pad(weight, (0, 0, 0, more))).view_as(x)
        of_weight = (rows.t() @ x.flatten(0, -2))[:-more]
        of_bias = rows.sum(0)[:-more] if ctx.needs_input_grad[2] else None
        return of_x, of_weight, of_bias, None

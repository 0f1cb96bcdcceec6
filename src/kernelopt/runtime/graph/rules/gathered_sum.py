"""Sums a few weighted and gathered rows, as a token collects its experts' outputs.

From 8 terms on, Inductor makes such a sum a reduction, which reads every row piecemeal.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Node

from ..conditions import require
from ..kernels.gathered_sum import sum_block
from ..match import Form, Match
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..operators import can_launch, operator
from ..shapes import shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "These rows are weighted, gathered and summed {} at a time: "
    "do all three in one kernel that reads whole rows."
)
MIN_TERMS, MAX_TERMS = 8, 32
MIN_WIDTH = 128  # a narrower row is read whole as it is
BLOCK, WARPS = 1024, 4
DTYPES = {torch.bfloat16, torch.float16, torch.float32}


def match(writes: Writes, node: Node) -> Match | None:
    """Match `(rows * weights)[index].view(tokens, terms, width).sum(1)`."""
    grouped = get_argument(node, 0, "input")
    if name_of(node) != "sum" or name_of(grouped) not in ("reshape", "view"):
        return None
    gathered: Any = get_argument(grouped, 0, "input")
    if name_of(gathered) != "getitem" or not all(map(is_tensor, gathered.args)):
        return None
    product, index = gathered.args
    require(value_of(index).dtype in (torch.int32, torch.int64), "a mask picks rows")
    ranks = [len(shape_of(it)) for it in (product, index, grouped, node)]
    is_plain = len(node.args) + len(node.kwargs) == 2 and ranks == [2, 1, 3, 2]
    require(is_plain and get_argument(node, 1, "dim") in (1, -2), "it is another sum")
    _, terms, width = shape_of(grouped)
    require(isinstance(terms, int) and isinstance(width, int), "its sizes may change")
    require(width == shape_of(product)[1] and width >= MIN_WIDTH, "it has no wide rows")
    require(MIN_TERMS <= terms <= MAX_TERMS, "it has too few or too many terms")
    require(value_of(product).dtype == value_of(grouped).dtype, "it reinterprets them")
    require(not value_of(node).requires_grad, "the kernel has no backward pass")
    require(can_launch(node), "Triton does not run on its device")
    require_reverse_mode(writes, node)
    nodes, operands = _read_product(product)
    compute = functools.partial(_compute, terms, value_of(node).dtype)
    return Match(
        *(node, [*nodes, gathered, grouped, node], [index, *operands]),
        [Form("fused", CHANGE.format(terms), compute)],
        parameters=[terms],
        changes_library_calls=False,
    )


def _read_product(product: Any) -> tuple[list[Node], list[Node]]:
    """Return the product's nodes, and its rows, weights and any mask of rows."""
    require(name_of(product) == "mul" and len(product.args) == 2, "it has no weights")
    shape = shape_of(product)
    rows, weights = product.args[:: 1 if shape_of(product.args[0]) == shape else -1]
    column = (shape[0], 1)
    require((shape_of(rows), shape_of(weights)) == (shape, column), "it broadcasts")
    dtypes = {value_of(it).dtype for it in (rows, weights)}
    require(dtypes <= DTYPES and not product.kwargs, "it has another type")
    if name_of(rows) == "masked_fill" and rows.args[2:] == (0,):
        source, is_zero = rows.args[:2]
        if (shape_of(source), shape_of(is_zero)) == (shape, column):
            return [rows, product], [source, weights, is_zero]
    return [product], [rows, weights]


def _compute(
    terms: int,
    dtype: torch.dtype,
    index: Tensor,
    rows: Tensor,
    weights: Tensor,
    is_zero: Tensor | None = None,
) -> Any:
    weights = weights.flatten()[index].float()  # this checks the range of the index
    places = index.long().remainder(rows.size(0))
    if is_zero is not None:
        places = places.masked_fill(is_zero.flatten()[index], -1)
    return sum_rows(rows, places, weights, terms, dtype)


def _allocate(
    rows: Tensor, index: Tensor, weights: Tensor, terms: int, dtype: torch.dtype
) -> Tensor:
    return rows.new_empty((index.shape[0] // terms, rows.shape[1]), dtype=dtype)


@operator(_allocate)
def sum_rows(
    rows: Tensor, index: Tensor, weights: Tensor, terms: int, dtype: torch.dtype
) -> Tensor:
    """Return each token's weighted sum of rows. An index of -1 stands for zeros."""
    out = _allocate(rows, index, weights, terms, dtype)
    if out.numel():
        operands = (it.contiguous() for it in (rows, index, weights))
        sum_block[(out.shape[0], triton.cdiv(out.shape[1], BLOCK))](
            *operands, out, *rows.shape, TERMS=terms, BLOCK=BLOCK, num_warps=WARPS
        )
    return out

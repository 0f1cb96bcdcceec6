"""Adds a few gathered rows one by one, as a token collects its experts' outputs.

From 8 terms on, Inductor makes such a sum a reduction, which reads every row piecemeal.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..conditions import require
from ..match import Form, Match
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..shapes import shape_of
from ..writes import Writes

CHANGE = (
    "These rows are gathered and summed {} at a time: "
    "gather each term on its own, and add them in fp32."
)
MIN_TERMS, MAX_TERMS = 8, 16
MIN_WIDTH = 128  # a narrower row is read whole as it is
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def match(writes: Writes, node: Node) -> Match | None:
    """Match `rows[index].view(tokens, terms, width).sum(1)`."""
    grouped = get_argument(node, 0, "input")
    if name_of(node) != "sum" or name_of(grouped) not in ("reshape", "view"):
        return None
    gathered: Any = get_argument(grouped, 0, "input")
    if name_of(gathered) != "getitem" or not all(map(is_tensor, gathered.args)):
        return None
    rows, index = gathered.args
    require(
        value_of(index).dtype in (torch.int32, torch.int64), "a mask picks its rows"
    )
    ranks = [len(shape_of(it)) for it in (rows, index, grouped, node)]
    is_plain = len(node.args) + len(node.kwargs) == 2 and ranks == [2, 1, 3, 2]
    require(is_plain and get_argument(node, 1, "dim") in (1, -2), "it is another sum")
    _, terms, width = shape_of(grouped)
    require(isinstance(terms, int) and isinstance(width, int), "its sizes may change")
    require(width == shape_of(rows)[1] and width >= MIN_WIDTH, "it sums no wide rows")
    require(MIN_TERMS <= terms <= MAX_TERMS, "it has too few or too many terms")
    require({value_of(it).dtype for it in (rows, grouped)} <= {*DTYPES}, "it is exact")
    require(not value_of(node).requires_grad, "each term would need its own scatter")
    compute = functools.partial(_compute, terms, value_of(node).dtype)
    return Match(
        *(node, [gathered, grouped, node], [rows, index]),
        [Form("unrolled", CHANGE.format(terms), compute)],
        parameters=[terms],
        changes_library_calls=False,
    )


def _compute(terms: int, dtype: torch.dtype, rows: Tensor, index: Tensor) -> Tensor:
    each = (rows[index[first::terms]].float() for first in range(terms))
    total: Tensor = functools.reduce(operator.add, each)
    return total.to(dtype)

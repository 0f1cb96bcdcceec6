"""Writes an embedding's gradient once, in its own type.

Inductor clears an fp32 copy of the whole table, adds to it, and reads it again. Here
only the rows that were looked up are summed, in a small table of their own.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from ..conditions import require
from ..match import Form, Match
from ..nodes import value_of
from ..operators import apply, traced_operator
from ..shapes import read_number, shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "This embedding's gradient is summed in an fp32 copy of the whole table: "
    "sum only the rows that were looked up."
)
MIN_ROWS = 2048
MIN_ROWS_PER_TOKEN = 4  # or the small table would be no smaller


def match(writes: Writes, node: Node) -> Match | None:
    """Match a lookup of few rows in a large table that is trained."""
    if node.target is not functional.embedding or not value_of(node).requires_grad:
        return None
    call = inspect.signature(functional.embedding).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    given = call.arguments
    tokens, table, padding = given["input"], given["weight"], given["padding_idx"]
    is_plain = not (given["scale_grad_by_freq"] or given["sparse"])
    require(is_plain and given["max_norm"] is None, "it has other options")
    require(not isinstance(padding, Node), "its padding_idx may change")
    require(shape_of(tokens), "it looks up one row")
    rows = shape_of(table)[0]
    count = math.prod(map(read_number, value_of(tokens).shape))
    enough = max(MIN_ROWS, MIN_ROWS_PER_TOKEN * count)
    require(isinstance(rows, int) and rows >= enough, "its table is small")
    require(value_of(table).is_floating_point(), "its table is complex")
    require_reverse_mode(writes, node)
    skipped = -1 if padding is None else padding % rows
    form = Form("compact", CHANGE, lambda *inputs: look_up(*inputs, skipped))
    inputs = [tokens, table]
    return Match(node, [node], inputs, [form], [padding], changes_library_calls=False)


@traced_operator
def look_up(tokens: Tensor, table: Tensor, skipped: int) -> Tensor:
    """Return the tokens' rows. The row `skipped` gets no gradient."""
    return apply(_LookUp, tokens, table, skipped)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, skipped: int) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.rows, ctx.skipped = table.shape[0], skipped
        return functional.embedding(tokens, table)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        tokens = ctx.saved_tensors[0].flatten().long()
        count = tokens.shape[0]
        # Equal tokens share the slot of any one of them. Other rows get zeros.
        places = torch.arange(count, device=tokens.device)
        slots = tokens.new_full((ctx.rows,), count).index_put((tokens,), places)
        # In float64, the order of the atomic adds does not show in the result.
        terms = upstream.flatten(0, -2).double()
        sums = terms.new_zeros(terms.shape)
        sums = sums.index_put((slots[tokens],), terms, accumulate=True)
        sums = functional.pad(sums.to(upstream.dtype), (0, 0, 0, 1))  # a masked load
        is_skipped = torch.arange(ctx.rows, device=tokens.device) == ctx.skipped
        return None, sums[slots.masked_fill(is_skipped, count)], None

"""Lets a group of query heads share its keys and values, instead of copying them."""

from typing import Any

from torch.fx import Node

from .. import fused
from ..attention import Attention, read_call
from ..match import Form, Match
from ..shapes import shape_of
from ..writes import Writes

AS_ROWS = (
    "Each head has one query: make a group's heads the rows of one query, instead of "
    "copying keys and values for each head."
)


def match(writes: Writes, node: Node) -> Match | None:
    """Match torch's attention on copied heads, under a mask that has to stay."""
    attention = read_call(writes, node)
    if not attention or attention.key.copies == 1:
        return None
    if attention.masks and attention.pattern:
        return None  # the rule for causal masks drops the copies too
    change = f"Heads share their keys and values: {fused.WITHOUT_COPIES}."
    grouped = fused.bind(attention, fused.attend_plainly, repeats=False)
    forms = [Form("grouped", change, grouped)]
    if _is_decoding(attention):
        rows = fused.bind(attention, _as_rows, repeats=False)
        forms.append(Form("rows", AS_ROWS, rows))
    return fused.build_match(attention, forms)


def _is_decoding(attention: Attention) -> bool:
    shapes = (shape_of(mask.tensor) for mask in attention.masks)
    has_one_mask = all(shape[-3:-2] in ((), (1,)) for shape in shapes)
    is_plain = not (attention.is_causal or attention.is_grouped or attention.dropout)
    return is_plain and has_one_mask and attention.scores_shape[-2] == 1


def _as_rows(
    attention: Attention,
    call: fused.Attend,
    query: Any,
    key: Any,
    value: Any,
    *masks: Any,
) -> Any:
    copies = attention.key.copies
    rows = query.squeeze(2).unflatten(1, (-1, copies))
    wide = (mask.expand(-1, -1, copies, -1) for mask in masks)
    return call(rows, key, value, *wide, enable_gqa=False).flatten(1, 2).unsqueeze(2)

"""Lets a group of query heads share its keys and values, instead of copying them."""

from torch.fx import Node

from ..attention import fused
from ..attention.call import read_call
from ..match import Form, Match
from ..writes import Writes


def match(writes: Writes, node: Node) -> Match | None:
    """Match torch's attention on copied heads, under a mask that has to stay."""
    attention = read_call(writes, node)
    if not attention or attention.key.copies == 1:
        return None
    if attention.masks and attention.pattern:
        return None  # the rule for causal masks drops the copies too
    change = f"Heads share their keys and values: {fused.WITHOUT_COPIES}."
    grouped = fused.bind(attention, fused.attend_plainly, repeats=False)
    return fused.build_match(attention, [Form("grouped", change, grouped)])

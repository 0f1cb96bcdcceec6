"""Hands attention that is written as two matmuls and a softmax to a fused kernel."""

from torch.fx import Node

from ..attention import fused
from ..attention.by_hand import read_by_hand
from ..match import Match
from ..writes import Writes

CHANGE = "This attention is written by hand: call scaled_dot_product_attention"


def match(writes: Writes, node: Node) -> Match | None:
    """Match the product of a softmax over scaled and masked scores with the values."""
    if not (attention := read_by_hand(writes, node)):
        return None
    if attention.pattern:
        change = CHANGE + " with is_causal=True" * (attention.pattern == "causal")
        forms = fused.list_forms(attention, change, fused.attend_plainly)
    else:
        fused.require_dense_form(attention)
        forms = fused.list_forms(attention, CHANGE, fused.attend_densely)
    return fused.build_match(attention, forms)

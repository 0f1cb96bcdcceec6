"""Replaces a mask that is proven causal by `is_causal`, which skips half the work."""

from torch.fx import Node

from ..attention import fused
from ..attention.call import read_call
from ..conditions import require
from ..match import Match
from ..writes import Writes

CHANGES = {
    "causal": "The attention mask is always causal: pass is_causal=True in its place",
    "unmasked": "The attention mask never hides anything: leave it out",
}


def match(writes: Writes, node: Node) -> Match | None:
    """Match torch's attention under a mask that is causal, or hides nothing."""
    attention = read_call(writes, node)
    if not attention or not attention.masks:
        return None
    require(attention.pattern, "its mask cannot be proven causal")
    change = CHANGES[str(attention.pattern)]
    forms = fused.list_forms(attention, change, fused.attend_plainly)
    return fused.build_match(attention, forms)

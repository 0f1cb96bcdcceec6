"""Makes a strided bias contiguous. With it as it is, CUDA has only the math kernel."""

import contextlib

import torch
from torch.fx import Node

from ..attention import fused
from ..attention.call import read_call
from ..attention.mask_terms import split_mask
from ..conditions import NoMatch, require
from ..match import Match
from ..nodes import value_of
from ..shapes import shape_of, to_expression
from ..writes import Writes

CHANGE = "The attention mask's strides rule out the fused kernels: make it contiguous"


def match(writes: Writes, node: Node) -> Match | None:
    """Match torch's attention under a mask whose last axis is not contiguous."""
    attention = read_call(writes, node)
    if not attention or attention.pattern:
        return None
    mask = attention.masks[0].tensor
    if not shape_of(mask) or to_expression(value_of(mask).stride(-1)) == 1:
        return None
    fused.require_dense_form(attention)
    require(value_of(mask).dtype in (torch.bool, attention.dtype), "its mask is cast")
    with contextlib.suppress(NoMatch):  # or else the mask is read as it was built
        fused.require_dense_form(split := split_mask(attention))
        attention = split
    forms = fused.list_forms(attention, CHANGE, fused.attend_densely)
    return fused.build_match(attention, forms)

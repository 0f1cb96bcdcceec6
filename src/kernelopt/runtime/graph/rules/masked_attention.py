"""Skips the keys that a mask hides, whose scores the library's kernels compute."""

import functools

import torch
from torch.fx import Node

from ..attention import flex, fused, spans
from ..attention.call import Attention
from ..attention.mask_terms import find_fill, is_windowed, read_masked
from ..conditions import require
from ..match import Form, Match
from ..nodes import value_of
from ..operators import can_launch
from ..shapes import shape_of
from ..writes import Writes

CHANGE = "The attention mask hides whole blocks of keys: skip them"
IN_TRITON = f"{CHANGE}, in a kernel that finds them anew in each call."
WITH_FLEX = f"{CHANGE}, with flex_attention and a block mask made from it."


def match(writes: Writes, node: Node) -> Match | None:
    """Match 16-bit attention under a mask that has to stay.

    FlexAttention is slower than the Triton kernel, and so serves only wider heads.
    """
    attention = read_masked(writes, node)
    if not attention or is_windowed(attention):
        return None
    require(not attention.has_gradient, "no backward pass has beaten the library's")
    require(attention.dtype != torch.float32, "only the library is fast in fp32")
    size = shape_of(attention.query)[-1]
    require(16 <= size <= flex.MAX_HEAD_SIZE, "its heads are too small or too large")
    if size <= spans.MAX_HEAD_SIZE:
        biases = [mask.kind for mask in attention.masks[:-1]]
        require(biases in ([], ["add"]), "it has more than a bias and then a mask")
        require(can_launch(node), "Triton does not run on its device")
        name, description, attend = "triton", IN_TRITON, spans.attend
    else:
        require(_suits_flex(attention), "FlexAttention does not take its mask")
        name, description, attend = "flex", WITH_FLEX, flex.attend
    fill = find_fill(attention)
    compute = fused.bind(attention, functools.partial(attend, fill), repeats=False)
    forms = [Form(name, description, compute)]
    windows = [mask.is_windowed for mask in attention.masks]
    return fused.build_match(attention, forms, name, fill, windows)


def _suits_flex(attention: Attention) -> bool:
    """It takes the boolean mask of torch's call, if that tells how many rows it has."""
    mask = attention.masks[0]
    is_boolean = mask.kind == "keep" and not attention.is_manual
    queries, keys = attention.scores_shape[2:]
    has_rows = queries == keys or shape_of(mask.tensor)[-2:] == (queries, keys)
    return is_boolean and has_rows and value_of(attention.output).is_cuda

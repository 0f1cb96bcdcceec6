"""Skips the keys that a mask hides, whose scores the library's kernels compute."""

import functools

import torch
from torch.fx import Node

from .. import flex, fused, spans
from ..attention import Attention
from ..conditions import require
from ..mask_terms import find_fill, is_windowed, read_masked
from ..match import Form, Match
from ..nodes import value_of
from ..operators import can_launch
from ..shapes import shape_of
from ..writes import Writes

CHANGE = "The attention mask hides whole blocks of keys: skip them"
FORMS = {
    "triton": (
        f"{CHANGE}, in a kernel that finds them anew in each call.",
        spans.attend,
    ),
    "flex": (
        f"{CHANGE}, with flex_attention and a block mask made from it.",
        flex.attend,
    ),
}


def match(writes: Writes, node: Node) -> Match | None:
    """Match 16-bit attention under a mask that has to stay."""
    attention = read_masked(writes, node)
    if not attention or is_windowed(attention):
        return None
    require(
        attention.dtype != torch.float32, "in fp32, only the library uses tensor cores"
    )
    size = shape_of(attention.query)[-1]
    require(16 <= size <= spans.MAX_HEAD_SIZE, "its heads are too small or too large")
    suits = {"triton": _suits_triton(attention), "flex": _suits_flex(attention)}
    require(any(suits.values()), "no kernel takes its masks")
    fill, forms = find_fill(attention), []
    for name in filter(suits.get, FORMS):
        description, attend = FORMS[name]
        compute = fused.bind(attention, functools.partial(attend, fill), repeats=False)
        forms.append(Form(name, description, compute))
    windows = [mask.is_windowed for mask in attention.masks]
    return fused.build_match(attention, forms, fill, windows, suits)


def _suits_triton(attention: Attention) -> bool:
    """It takes one mask of any kind, after at most one bias."""
    has_one_mask = [mask.kind for mask in attention.masks[:-1]] in ([], ["add"])
    return has_one_mask and not attention.has_gradient and can_launch(attention.output)


def _suits_flex(attention: Attention) -> bool:
    """It takes the boolean mask of torch's call, if that tells how many rows it has."""
    mask = attention.masks[0]
    is_boolean = mask.kind == "keep" and not attention.is_manual
    queries, keys = attention.scores_shape[2:]
    has_rows = queries == keys or shape_of(mask.tensor)[-2:] == (queries, keys)
    return is_boolean and has_rows and value_of(attention.output).is_cuda

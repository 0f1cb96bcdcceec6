"""Describes an attention, however it is spelled, and reads torch's call for it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from ..conditions import require
from ..nodes import get_argument, name_of, value_of
from ..shapes import read_number, shape_of
from ..writes import Writes, require_reverse_mode
from .heads import Heads, read_heads
from .masks import Mask, Pattern, prove_pattern

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
BACKENDS = {"CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "MATH"}


@dataclass(frozen=True)
class Attention:
    """This is `softmax(query @ key.mT * scale, under the masks) @ value`."""

    writes: Writes
    output: Node
    nodes: tuple[Node, ...]  # without those that copy heads
    query: Node
    key: Heads
    value: Heads
    masks: tuple[Mask, ...]  # in the order in which they are applied
    scale: float | None
    dropout: float = 0.0
    is_causal: bool = False
    is_grouped: bool = False  # the call has `enable_gqa` already
    is_manual: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """This is the type that it multiplies in, to which autocast converts."""
        dtype: torch.dtype = value_of(self.output).dtype
        return dtype

    @property
    def has_gradient(self) -> bool:
        """Tell whether a backward pass goes through it."""
        return bool(value_of(self.output).requires_grad)

    @property
    def scores_shape(self) -> tuple[Any, ...]:
        """This ends with the numbers of queries and of keys."""
        keys = shape_of(self.key.source)[-3 if self.key.is_transposed else -2]
        return (*shape_of(self.output)[:-1], keys)

    @property
    def score_scale(self) -> float:
        """This is its scale, or else torch's default for a head of static size."""
        return shape_of(self.query)[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def empty_row(self) -> float:
        """This is its output for a query whose scores are all -inf."""
        return math.nan if self.is_manual else 0.0

    @cached_property
    def pattern(self) -> Pattern | None:
        """This is what its masks are proven to do, if anything."""
        return prove_pattern(self.writes, self.masks, self.scores_shape, self.dtype)


def read_call(writes: Writes, node: Node) -> Attention | None:
    """Return the attention if the node calls `scaled_dot_product_attention`."""
    if node.target is not functional.scaled_dot_product_attention:
        return None
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    query, key, value, mask, dropout, is_causal = (
        get_argument(node, position, name) for position, name in enumerate(names)
    )
    require({len(shape_of(it)) for it in (query, key, value)} == {4}, "it is not 4D")
    require(not isinstance(is_causal, Node), "is_causal depends on a size")
    require(not (is_causal and mask), "it has both is_causal and a mask")
    masks: tuple[Mask, ...] = ()
    if mask is not None:
        require(len(shape_of(mask)) <= 4, "its mask has more axes than its scores")
        is_boolean = value_of(mask).dtype == torch.bool
        masks = (Mask(mask, node, "keep" if is_boolean else "add"),)
    scale, is_grouped = node.kwargs.get("scale"), bool(node.kwargs.get("enable_gqa"))
    heads = {shape_of(it)[1] for it in (query, key, value)}
    require(is_grouped or len(heads) == 1, "its heads are broadcast")
    attention = Attention(
        *(writes, node, (node,), query, *read_heads(key, value), masks),
        scale=None if scale is None else read_number(scale),
        dropout=float(read_number(dropout or 0.0)),
        is_causal=bool(is_causal),
        is_grouped=is_grouped,
    )
    require_free_choice(attention)
    return attention


def require_free_choice(attention: Attention) -> None:
    """Raise `NoMatch` unless torch may choose any of its kernels for the attention."""
    require(attention.dtype in DTYPES, "no fused kernel takes its type")
    writes, flags = attention.writes, torch.backends.cuda
    require_reverse_mode(writes, attention.output)
    earlier = writes.nodes[: writes.order[attention.output]]
    settings: list[Any] = [node for node in earlier if "_sdp" in name_of(node)]
    is_free = all(
        getattr(flags, f"{backend}_sdp_enabled")()
        for backend in ("cudnn", "flash", "math", "mem_efficient")
    )
    require(is_free, "a backend is forced")
    if settings:  # the last may be the end of an `sdpa_kernel` block
        is_block = all(name_of(node) == "_sdpa_kernel" for node in settings)
        require(is_block and not settings[-1].args[1], "a backend is forced")
        allowed = {backend.args[0] for backend in settings[-1].args[0]}
        require(allowed >= BACKENDS, "a backend is forced")

"""Reads an attention with its mask in terms, which need not become one tensor."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from ..conditions import require
from ..nodes import is_tensor, name_of, value_of
from ..shapes import is_reshape, shape_of
from ..writes import Writes
from .by_hand import read_by_hand
from .call import Attention, read_call
from .masks import Mask, is_hiding

MAX_WINDOW = 64  # tokens
MAX_WINDOW_HEAD_SIZE = 64


def read_masked(writes: Writes, node: Node) -> Attention | None:
    """Return the attention that ends at the node, if it has a mask that must stay."""
    attention = read_call(writes, node) or read_by_hand(writes, node)
    if not attention or attention.pattern:
        return None
    if not attention.is_manual:
        dtype = value_of(attention.masks[0].tensor).dtype
        require(dtype in (torch.bool, attention.dtype), "its mask may be cast")
        attention = split_mask(attention)
    shape = attention.scores_shape
    require(len(shape) == 4 and shape[2] != 1, "it has no heads, or one query")
    require(not attention.dropout, "it would draw other random numbers")
    require(attention.scale is None or attention.scale > 0, "its scale is not positive")
    query, key, value = map(
        shape_of, (attention.query, attention.key.source, attention.value.source)
    )
    require(key == value and key[0] == query[0], "its keys or values are broadcast")
    require(isinstance(key[3], int), "the size of its heads varies")
    for mask in attention.masks:
        require(
            shape_of(mask.tensor)[-1:] == shape[-1:], "a mask is the same for all keys"
        )
        require(value_of(mask.tensor).dtype != torch.float64, "a mask is in float64")
    return attention


def is_windowed(attention: Attention) -> bool:
    """Tell whether it is among a few tokens, under biases that all images share."""
    queries, keys = attention.scores_shape[2:]
    is_small = isinstance(keys, int) and queries == keys and keys <= MAX_WINDOW
    if not is_small or shape_of(attention.query)[-1] > MAX_WINDOW_HEAD_SIZE:
        return False
    masks, own = attention.masks, attention.key.copies == 1 and not attention.is_grouped
    windowed = [mask for mask in masks if mask.is_windowed]
    batches = {shape_of(it.tensor)[:-3] for it in masks if not it.is_windowed}
    is_shared = batches <= {(), (1,)} and len(windowed) <= 1
    return (
        own and is_shared and len(masks) <= 2 and all(it.kind == "add" for it in masks)
    )


def split_mask(attention: Attention) -> Attention:
    """Look through the `where` or the sum that made the call's mask of a bias."""
    built: Any = attention.masks[0].tensor
    name, nodes = name_of(built), [built]
    if built.kwargs or value_of(built).dtype != attention.dtype:
        return attention
    if name == "where" and built.op == "call_function" and len(built.args) == 3:
        keep, bias, fill = built.args
        if not (isinstance(fill, float) and is_hiding(fill, attention.dtype)):
            return attention
        if -math.inf < fill < torch.finfo(attention.dtype).min:
            return attention  # it is rounded, perhaps to -inf
        masks = [Mask(bias, built, "add"), Mask(keep, built, "keep", fill)]
    elif name == "add" and all(map(is_tensor, built.args)):
        masks = [_read_term(term, built, nodes) for term in built.args]
        if attention.dtype == torch.float16 and not any(it.is_windowed for it in masks):
            return attention  # a fully masked row depends on how the sum is rounded
    else:
        return attention
    keys, writes = attention.scores_shape[-1:], attention.writes
    is_plain = all(
        is_tensor(mask.tensor)
        and shape_of(mask.tensor)[-1:] == keys
        and value_of(mask.tensor).is_floating_point() == (mask.kind == "add")
        for mask in masks
    )
    if not is_plain or any(map(writes.find_writers, nodes)):
        return attention
    return replace(attention, masks=tuple(masks), nodes=(*attention.nodes, *nodes))


def _read_term(term: Any, reader: Node, nodes: list[Node]) -> Mask:
    """Look through a copy of the windows' mask for each image, and note its nodes."""
    if is_reshape(term) and name_of(expanded := term.args[0]) == "expand":
        source, shape = expanded.args[0], shape_of(expanded)
        is_merged = len(shape) == 5 and shape[2:] == shape_of(term)[1:]
        if is_merged and shape_of(source)[:-3] == (1, shape[1]):
            nodes += [term, expanded]
            return Mask(source, reader, "add", is_windowed=True)
    return Mask(term, reader, "add")


def find_fill(attention: Attention) -> float:
    """Return what its last mask makes of a hidden score, in torch's own choice.

    For cuDNN, torch 2.11 turns False into -65504. An empty row then sees all keys.
    """
    mask = attention.masks[-1]
    if mask.kind != "keep" or mask.reader is not attention.output:
        return mask.fill
    call: Any = attention.output
    args, kwargs = torch.fx.map_arg((call.args, call.kwargs), value_of)
    output, spy = value_of(call), _LowestScalar()
    is_narrow = attention.dtype.itemsize == 2
    with (
        torch.inference_mode(False),  # in which the call would not be taken apart
        torch.set_grad_enabled(attention.has_gradient),
        torch.autocast(output.device.type, attention.dtype, enabled=is_narrow),
        output.fake_mode,
        enable_python_dispatcher(),  # as Dynamo ran it, so that it adds no guard
        spy,
    ):
        functional.scaled_dot_product_attention(*args, **kwargs)
    return spy.lowest or mask.fill


class _LowestScalar(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lowest = 0.0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.scalar_tensor.default:
            self.lowest = min(self.lowest, args[0])
        return func(*args, **(kwargs or {}))

"""Builds the FlexAttention form, whose block mask is made anew in each call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask

from ..operators import operator
from .call import Attention

MAX_HEAD_SIZE = 256
BLOCK = 128
OPTIONS = {
    **dict.fromkeys(("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "OUTPUT_MAX"), False),
    "BLOCKS_ARE_CONTIGUOUS": False,
    "OUTPUT_LOGSUMEXP": False,
    "WRITE_DQ": True,
    "BACKEND": "TRITON",
}


def attend(fill: float, attention: Attention, _: object, *tensors: Any) -> Any:
    """Attend under a boolean mask. With a finite fill, an empty row sees all keys."""
    query, key, value, keep = tensors
    keep = store_mask(keep, fill > -math.inf)
    kinds = _record(_classify_blocks, keep)
    lists = [each(kinds[at]) for at in range(2) for each in (count_blocks, list_blocks)]
    return _record(_call, query, key, value, keep, attention.score_scale, *lists)


@operator(lambda keep, _: keep.new_empty(keep.shape))
def store_mask(keep: Tensor, opens_empty_rows: bool) -> Tensor:
    """Copy the mask, since torch 2.11 cannot lower a `mask_mod` on a fused one."""
    stored = keep.clone(memory_format=torch.contiguous_format)
    return stored.logical_or_(~keep.any(-1, True)) if opens_empty_rows else stored


def _record(function: Any, first: Any, *others: Any) -> Any:
    """Put a call into the form as one node, which is traced only after Dynamo."""
    torch.compiler.allow_in_graph(function)
    return first.tracer.create_proxy("call_function", function, (first, *others), {})


def _classify_blocks(keep: Tensor) -> Tensor:
    """Return which blocks are partly masked, and then which are wholly clear."""
    if keep.shape[2] == 1:  # the rule requires as many queries as keys then
        keep = keep.expand(-1, -1, keep.shape[3], -1)
    rows, columns = ((size + BLOCK - 1) // BLOCK for size in keep.shape[2:])
    padding = 0, columns * BLOCK - keep.shape[3], 0, rows * BLOCK - keep.shape[2]
    tiles = functional.pad(keep, padding).unflatten(3, (columns, BLOCK))
    kept = tiles.unflatten(2, (rows, BLOCK)).sum((3, 5))
    return torch.stack([(kept > 0) & (kept < BLOCK * BLOCK), kept == BLOCK * BLOCK])


# These are operators to fix their strides. The template reads that of the heads' axis,
# which Inductor would choose freely where a mask has one head.
@operator(lambda blocks: blocks.new_empty(blocks.shape[:-1], dtype=torch.int32))
def count_blocks(blocks: Tensor) -> Tensor:
    """Return how many blocks each row has."""
    return blocks.sum(-1, dtype=torch.int32).contiguous()


@operator(lambda blocks: blocks.new_empty(blocks.shape, dtype=torch.int32))
def list_blocks(blocks: Tensor) -> Tensor:
    """Return the columns of each row, with those of its blocks first."""
    return blocks.int().argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _call(
    query: Tensor, key: Tensor, value: Tensor, keep: Tensor, scale: float, *lists: Any
) -> Any:
    """Call the operator itself, since `flex_attention` would start Dynamo again."""
    sizes, for_backward = (query.shape[2], key.shape[2]), [None] * 4
    fields: Any = sizes, *lists, *for_backward, (BLOCK, BLOCK), _is_kept
    blocks = BlockMask(*fields)
    options = dict(OPTIONS)
    keep = keep.expand(*query.shape[:3], -1)
    return torch.ops.higher_order.flex_attention(
        query, key, value, _keep_score, blocks.as_tuple(), scale, options, (), (keep,)
    )[0]


def _keep_score(score: Tensor, *_: Tensor) -> Tensor:
    return score


def _is_kept(
    batch: Tensor, head: Tensor, row: Tensor, column: Tensor, keep: Tensor
) -> Any:
    return torch.ops.aten.index(keep, [batch, head, row, column])

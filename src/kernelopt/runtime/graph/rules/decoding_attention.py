"""Reads only the filled part of a static cache, which the mask tells at every call."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..attention import fused
from ..attention.call import Attention, read_call
from ..attention.mask_terms import find_fill
from ..attention.masks import ABSORBING
from ..conditions import require
from ..kernels.decoding import attend_split, combine_splits
from ..match import Form, Match
from ..nodes import get_argument, value_of
from ..operators import can_launch, operator
from ..shapes import shape_of
from ..writes import Writes

MAX_WIDTH = 256
MAX_ROWS = 64
MAX_SPLITS = 64
PROGRAMS = 256  # keys are split until there are about so many, to fill the GPU
BLOCK_BYTES = 16384  # of keys, in each step of a program
MAX_BLOCK = 128
SCAN = 2048
OPTIONS = {"num_warps": 4, "num_stages": 3}

CHANGE = (
    "Each head has one query: call a flash-decoding kernel, which reads only the keys "
    "and values that the mask shows, and once for all heads that share them."
)


def match(writes: Writes, node: Node) -> Match | None:
    """Match torch's attention for one query, under a mask that has to stay."""
    attention = read_call(writes, node)
    if not attention or attention.scores_shape[-2] != 1 or not attention.masks:
        return None
    require(not attention.pattern, "its mask is known")
    require(not (attention.has_gradient or attention.dropout), "it is being trained")
    require(can_launch(node), "Triton does not run on its device")
    query = shape_of(attention.query)
    key, value = (
        shape_of(get_argument(node, *it)) for it in ((1, "key"), (2, "value"))
    )
    require(key == value and key[0] == query[0], "its operands differ in shape")
    require(not isinstance(key[3], int) or key[3] <= MAX_WIDTH, "its heads are wide")
    mask = value_of(attention.masks[0].tensor)
    require(mask.dtype in (torch.bool, attention.dtype), "its mask has another type")
    fill = find_fill(attention)
    compute = fused.bind(attention, functools.partial(_attend, fill), repeats=False)
    return fused.build_match(attention, [Form("split", CHANGE, compute)], fill)


def _attend(fill: float, attention: Attention, _: fused.Attend, *tensors: Any) -> Any:
    return attend_visible(*tensors, attention.scale, fill)


def _allocate(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


# For exact strides, Inductor would build the mask anew in each layer.
@operator(_allocate, layout=torch.Tag.flexible_layout)
def attend_visible(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    fill: float,
) -> Tensor:
    """Compute attention of one query. False in the mask adds `fill` to a score."""
    (batch, heads, _, width), keys = query.shape, key.shape[2]
    copies = heads // key.shape[1]
    rows = copies if mask.shape[1] == 1 and copies <= MAX_ROWS else 1
    mask = mask.expand(batch, heads, 1, keys)
    sizes = {"WIDTH": width, "BLOCK_D": _pad(width)}
    block = max(16, min(MAX_BLOCK, BLOCK_BYTES // (_pad(width) * key.itemsize)))
    groups = batch * heads // rows
    splits = max(1, min(PROGRAMS // groups, -(keys // -block), MAX_SPLITS))
    out = _allocate(query)
    parts: list[Tensor | None] = [out, None, None]
    if splits > 1:
        sums = (batch * heads * splits * count for count in (width, 1, 1))
        parts = [query.new_empty(count, dtype=torch.float32) for count in sums]
    attend_split[groups, splits](
        *(query, key, value, mask, *parts),
        *(*_row_strides(query), *key.stride(), *value.stride(), *_row_strides(mask)),
        *(heads, keys, width**-0.5 if scale is None else scale, fill),
        COPIES=copies,
        ROWS=rows,
        HIDING=max(ABSORBING, torch.finfo(query.dtype).min, fill),
        SCAN=SCAN,
        BLOCK_M=_pad(rows),
        BLOCK_N=block,
        **sizes | OPTIONS,
    )
    if splits > 1:
        combine = combine_splits[(batch * heads,)]
        combine(*parts, out, splits, BLOCK_S=_pad(splits), **sizes, num_warps=1)
    return out


def _pad(size: int) -> int:
    """Return the side of the smallest block that holds it, and that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def _row_strides(tensor: Tensor) -> tuple[int, int, int]:
    batch, head, _, column = tensor.stride()
    return batch, head, column

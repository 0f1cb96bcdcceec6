"""Computes attention within small windows, as in Swin, in one tile for each."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Node

from ...gpus import count_multiprocessors
from ..attention import fused
from ..attention.call import Attention
from ..attention.mask_terms import is_windowed, read_masked
from ..attention.strides import allocate_output, list_strides, with_dense_rows
from ..conditions import require
from ..kernels.windowed_attention import attend_windows
from ..match import Form, Match
from ..operators import can_launch, operator
from ..writes import Writes

CHANGE = (
    "This attention is within small windows: compute it in one kernel, which reads "
    "the bias and the mask once for many images."
)
PROGRAMS_PER_SM = 4  # that can run at once. A second wave would read the biases again.


def match(writes: Writes, node: Node) -> Match | None:
    """Match attention among a few tokens, under biases that all images share."""
    attention = read_masked(writes, node)
    if not attention or not is_windowed(attention):
        return None
    require(not attention.has_gradient, "its kernel has no backward pass")
    require(can_launch(node), "Triton does not run on its device")
    form = Form("triton", CHANGE, fused.bind(attention, _attend, repeats=False))
    windows = [mask.is_windowed for mask in attention.masks]
    return fused.build_match(attention, [form], windows)


def _attend(attention: Attention, _: fused.Attend, *tensors: Any) -> Any:
    query, key, value, bias, *mask = tensors
    options = attention.score_scale, attention.is_manual
    return windowed_attention(query, key, value, bias, next(iter(mask), None), *options)


@operator(allocate_output)
def windowed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    scale: float,
    empty_is_nan: bool,
) -> Tensor:
    """Attend under one or two terms, each of which has one window or all of them."""
    terms = bias, bias if mask is None else mask
    tensors = [*map(with_dense_rows, (query, key, value, *terms))]
    batch, heads, tokens, size = query.shape
    windows, out = max(map(len, terms)), allocate_output(query)
    images = batch // windows
    at_once = PROGRAMS_PER_SM * count_multiprocessors(query.device)
    images_each = triton.cdiv(images, max(1, at_once // (windows * heads)))
    attend_windows[(triton.cdiv(images, images_each) * windows * heads,)](
        *(*tensors, out, *list_strides(*tensors), windows, images),
        HEADS=heads,
        TOKENS=tokens,
        DIM=size,
        SCALE=scale,
        HAS_MASK=mask is not None,
        EMPTY_IS_NAN=empty_is_nan,
        BLOCK=max(16, triton.next_power_of_2(tokens)),
        BLOCK_D=max(16, triton.next_power_of_2(size)),
        STAGES=1 if query.dtype == torch.float32 else 3,
        num_warps=4,
    )
    return out

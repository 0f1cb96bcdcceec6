"""Builds the Triton form of masked attention, which visits only the keys in sight."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..kernels.masked_attention import attend_spans, scan_mask
from ..nodes import value_of
from ..operators import operator
from ..shapes import shape_of, to_expression
from .call import Attention
from .masks import ABSORBING, Mask
from .strides import allocate_output, list_strides, with_dense_rows

MAX_HEAD_SIZE = 128


def choose_config(head_size: int) -> tuple[int, int, int, int, int | None]:
    """Return `BLOCK_M`, `BLOCK_N`, the warps, the stages and the most registers."""
    if head_size <= 32:
        return 128, 32, 4, 2, None
    # With 128 registers, two programs share an SM, and one's dots hide the other's exp.
    return 128, 64 if head_size <= 64 else 32, 8, 3, 128


def attend(fill: float, attention: Attention, _: object, *tensors: Any) -> Any:
    """Scan the last mask, once for all layers. A mask before it is a bias."""
    query, key, value, *biases, mask = tensors
    last, head_size = attention.masks[-1], shape_of(attention.query)[-1]
    if last.kind == "add":
        fill = max(ABSORBING, torch.finfo(value_of(last.tensor).dtype).min)
    mask, bias = _lay_out(mask, last), next(iter(biases), None)
    bias = bias if bias is None else _lay_out(bias, attention.masks[0])
    spans = find_spans(mask, last.kind, fill, head_size)
    options = last.kind, fill, attention.score_scale, attention.is_manual
    return masked_attention(query, key, value, mask, bias, spans, *options)


def _lay_out(tensor: Any, mask: Mask) -> Any:
    """Copy a strided term here, where all layers share the copy."""
    is_dense = to_expression(value_of(mask.tensor).stride(-1)) == 1
    return tensor if is_dense else tensor.contiguous()


def _allocate_spans(mask: Tensor, kind: str, hidden: float, head_size: int) -> Tensor:
    block_m = choose_config(head_size)[0]
    blocks = (mask.shape[2] + block_m - 1) // block_m
    return mask.new_empty(*mask.shape[:2], blocks, 4, dtype=torch.int32)


@operator(_allocate_spans)
def find_spans(mask: Tensor, kind: str, hidden: float, head_size: int) -> Tensor:
    """Return which keys each block of queries sees, and for which it needs no mask."""
    mask, spans = with_dense_rows(mask), _allocate_spans(mask, kind, hidden, head_size)
    block_m, block_n, *_ = choose_config(head_size)
    scan_mask[(spans.numel() // 4,)](
        *(mask, spans, *list_strides(mask), *mask.shape[1:]),
        KIND=kind,
        HIDDEN=hidden,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=4,
    )
    return spans


@operator(allocate_output)
def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    spans: Tensor,
    kind: str,
    hidden: float,
    scale: float,
    is_manual: bool,
) -> Tensor:
    """Attend within the spans. A mask with fewer samples than the query recurs."""
    terms = mask, mask if bias is None else bias
    tensors = [*map(with_dense_rows, (query, key, value, *terms)), spans]
    (batch, heads, queries, size), out = query.shape, allocate_output(query)
    block_m, block_n, warps, stages, registers = choose_config(size)
    attend_spans[(batch * heads * triton.cdiv(queries, block_m),)](
        *(*tensors, out, *list_strides(*tensors), *map(len, terms)),
        *(queries, key.shape[2]),
        HEADS=heads,
        GROUP=heads // key.shape[1],
        DIM=size,
        SCALE=scale,
        KIND=kind,
        HIDDEN=hidden,
        ADDS_FILL=not is_manual,
        HAS_BIAS=bias is not None,
        EMPTY_IS_NAN=is_manual,
        IS_EVEN=key.shape[2] % block_n == 0,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=max(16, triton.next_power_of_2(size)),
        STAGES=stages,
        num_warps=warps,
        maxnreg=registers,
    )
    return out

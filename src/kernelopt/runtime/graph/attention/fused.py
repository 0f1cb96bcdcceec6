"""Builds the forms that hand an attention to torch's fused kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from ..conditions import require
from ..match import Form, Match
from ..nodes import value_of
from ..shapes import shape_of
from .call import Attention
from .masks import ABSORBING

FP16_LOWEST = torch.finfo(torch.float16).min
WITHOUT_COPIES = "pass enable_gqa=True instead of copying keys and values for each head"

# This takes the attention, torch's call, the query, key and value, and then the masks.
Attend = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class AttentionMatch(Match):
    """This match also tells its masks and heads, for which gate 2 has more sets."""

    attention: Attention


def find_attention(match: Match) -> Attention | None:
    """Return the attention that the match is, if it is one."""
    return match.attention if isinstance(match, AttentionMatch) else None


def build_match(attention: Attention, forms: Sequence[Form], *more: object) -> Match:
    """Return the match, with more parameters. A proven mask is none of its inputs."""
    if attention.has_gradient:
        _require_unchanged(attention)
    key, value = attention.key, attention.value
    masks = [] if attention.pattern else [mask.tensor for mask in attention.masks]
    parameters = [
        *(attention.pattern, [(mask.kind, mask.fill) for mask in attention.masks]),
        *(key.copies, key.is_transposed, value.is_transposed, attention.is_grouped),
        *(attention.scale, attention.dropout, attention.is_causal, attention.is_manual),
        *more,
    ]
    return AttentionMatch(
        output=attention.output,
        nodes=(*attention.nodes, *key.nodes, *value.nodes),
        inputs=(attention.query, key.source, value.source, *masks),
        forms=forms,
        parameters=parameters,
        shared=masks,
        attention=attention,
    )


def _require_unchanged(attention: Attention) -> None:
    """A fused kernel saves tensors for its backward pass that the original may not."""
    writes, output = attention.writes, attention.output
    saved = [attention.query, attention.key.source, attention.value.source]
    if attention.is_manual:
        saved.append(output)
        require(not writes.is_returned(output), "the caller may change its output")
    is_changed = any(writes.find_between(it, output, writes.nodes[-1]) for it in saved)
    require(not is_changed, "a tensor changes before its backward pass")


def list_forms(attention: Attention, change: str, attend: Attend) -> list[Form]:
    """Return the ways to call `attend`, of which the gates and the clock choose one.

    CUDA's fp32 kernel needs the heads' copies. The CPU's kernels need the check.
    """
    is_cuda = value_of(attention.output).is_cuda
    forms = [Form("plain", f"{change}.", bind(attention, attend, repeats=True))]
    repeats = attention.key.copies == 1 or (
        is_cuda and attention.dtype == torch.float32
    )
    if attention.key.copies > 1:
        compute = bind(attention, attend, repeats=False)
        grouped = Form("grouped", f"{change}, and {WITHOUT_COPIES}.", compute)
        forms.insert(int(repeats), grouped)

    def attend_checked(attention: Attention, call: Attend, *tensors: Any) -> Any:
        checked = functools.partial(_show_non_finite, attention, call)
        return attend(attention, checked, *tensors)

    compute = bind(attention, attend_checked, repeats=repeats)
    checked = Form("checked", forms[0].description, compute)
    return [*forms, checked] if is_cuda else [checked, *forms]


def bind(attention: Attention, attend: Attend, *, repeats: bool) -> Callable[..., Any]:
    """Return a function of the match's inputs, which gives `attend` four axes."""
    call = functools.partial(
        functional.scaled_dot_product_attention,
        dropout_p=attention.dropout,
        is_causal=attention.is_causal or attention.pattern == "causal",
        scale=attention.scale,
        enable_gqa=attention.is_grouped or (attention.key.copies > 1 and not repeats),
    )
    has_heads = len(attention.scores_shape) == 4

    def compute(query: Any, key: Any, value: Any, *masks: Any) -> Any:
        key = attention.key.arrange(key.to(attention.dtype), repeats=repeats)
        value = attention.value.arrange(value.to(attention.dtype), repeats=repeats)
        tensors = [query.to(attention.dtype), key, value]
        for tensor, mask in zip(masks, attention.masks if masks else (), strict=True):
            tensors.append(mask.arrange(tensor, len(attention.scores_shape)))
        if has_heads:
            return attend(attention, call, *tensors)
        return attend(attention, call, *(t.unsqueeze(1) for t in tensors)).squeeze(1)

    return compute


def attend_plainly(_: Attention, call: Attend, *tensors: Any) -> Any:
    """Make the call with the mask as it is, if one is left."""
    return call(*tensors)


def require_dense_form(attention: Attention) -> None:
    """Raise `NoMatch` unless `attend_densely` computes the same as the attention."""
    require(not attention.has_gradient, "a fully masked row would get another gradient")
    is_windowed = any(mask.is_windowed for mask in attention.masks)
    require(not is_windowed, "its mask would be copied for each image")
    lengths = {shape_of(mask.tensor)[-1:] for mask in attention.masks}
    require(lengths == {attention.scores_shape[-1:]}, "a mask is the same for all keys")
    # The kernel takes one bias of its own type, and a bias may grow with the length.
    dtype, added = attention.dtype, [it for it in attention.masks if it.kind == "add"]
    terms = [it.tensor for it in added] + [it.reader for it in added[1:]]
    dtypes = {value_of(term).dtype for term in terms}
    require(dtype == torch.float32 or dtypes <= {dtype}, "its bias would be rounded")
    is_absorbing = all(mask.fill <= ABSORBING for mask in attention.masks)
    require(is_absorbing or not added, "its bias may sink a score below a hidden one")


def attend_densely(
    attention: Attention, call: Attend, query: Any, key: Any, value: Any, *masks: Any
) -> Any:
    """Make the call with one contiguous bias, which is read anew in every call.

    Fused kernels differ in what they give for a fully masked row, so none gets one.
    """
    bias: Any = None
    hidden: Any = None
    for tensor, mask in zip(masks, attention.masks, strict=True):
        if mask.kind == "add":
            bias = tensor.float() if bias is None else bias + tensor
            continue
        hides = tensor if mask.kind == "hide" else ~tensor
        hidden = hides if hidden is None else hidden | hides
        fill = min(mask.fill, ABSORBING)
        bias = torch.where(hides, fill, 0.0 if bias is None else bias)
    top = bias.amax(-1, keepdim=True)
    is_empty = top == -math.inf
    bias = (bias - torch.where(top < FP16_LOWEST, top, 0.0)).masked_fill(is_empty, 0.0)
    bias = bias.to(attention.dtype).contiguous()
    query = query.masked_fill(top <= ABSORBING, 0.0)  # rounding hides such scores
    if hidden is None or not attention.is_manual:
        return call(query, key, value, bias).masked_fill(is_empty, attention.empty_row)
    # `masked_fill` keeps a hidden key's NaN out of the scores, and a bias would not.
    output = call(query, key.masked_fill(_is_spoiled(key), 0.0), value, bias)
    sees_one = (_find_spoiled_keys(query, key) & ~hidden).any(-1, keepdim=True)
    return output.masked_fill(is_empty | sees_one, math.nan)


def _show_non_finite(
    attention: Attention, call: Attend, query: Any, key: Any, value: Any, *bias: Any
) -> Any:
    """Give NaN for a query that is or sees a NaN or Inf. Some kernels would give 0."""
    keys = _find_spoiled_keys(query, key)
    if bias:
        sees_one = (keys & (bias[0] > ABSORBING)).any(-1, keepdim=True)
    elif attention.pattern == "causal":
        device = value_of(attention.output).device
        rows, columns = (torch.arange(it.size(2), device=device) for it in (query, key))
        first = torch.where(keys, columns, query.size(2)).amin(-1, keepdim=True)
        sees_one = first <= rows.unsqueeze(1)
    else:
        sees_one = keys.any(-1, keepdim=True)
    factor = torch.where(_is_spoiled(query) | sees_one, math.nan, 1.0)
    return call(query, key, value, *bias) * factor.to(attention.dtype)


def _is_spoiled(rows: Any) -> Any:
    return ~rows.isfinite().all(-1, keepdim=True)


def _find_spoiled_keys(query: Any, key: Any) -> Any:
    """Return which keys hold a NaN or Inf, as one row of scores for each query head."""
    copies = query.size(1) // key.size(1)
    return _is_spoiled(key).repeat_interleave(copies, dim=1).transpose(-1, -2)

"""Holds what gate 2 does only for attention: with padding, with dropout, and with masked NaNs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.measure.examine import Outputs
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.runtime.graph.attention.call import Attention
from kernelopt.runtime.graph.attention.masks import ABSORBING, Mask

DROPOUT_POSITION = 4
MAX_TRACED_SCORES = 1 << 26
LEFT_PADDED = replace(draw.SIGNED, name="left-padded")
# A band's ends move inward by this many keys. So each falls in odd and in even tiles of 32 or 64.
BAND_INSETS = ((0, 0), (64, 0), (0, 64), (32, 32))
BANDED = tuple(replace(draw.SIGNED, name=f"banded ({at + 1})") for at in range(len(BAND_INSETS)))
FULLY_MASKED = replace(draw.SIGNED, name="fully masked")
# Such a row is zeros, the mean of the values, or unmasked attention. These differ by far more.
MAX_MASKED_ROW_DISTANCE = 1 / 8
SATURATING = ("large", "far-negative", "ramped", "large-mean", "row-offset")  # among gate 2's sets


def pad_left(attention: Attention, values: Mapping[fx.Node, Tensor]) -> None:
    """Hide most keys from every query, and all from the first. A kernel's first tiles are empty."""
    for mask in attention.masks:
        tensor = torch.atleast_2d(values[mask.tensor])
        hidden = _choose_hidden(mask, tensor)
        tensor[..., : 3 * tensor.shape[-1] // 4].fill_(hidden)
        if tensor.shape[-2] > 1 and tensor.stride(-2):
            tensor[..., 0, :].fill_(hidden)


def show_band(mask: Mask, tensor: Tensor, turn: int) -> None:
    """Show a sliding band of keys, so that clear tiles have masked and hidden ones on each side.

    Each turn has another band, and so has the next sample or head.
    """
    tensor = torch.atleast_2d(tensor)
    tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    axes = (torch.arange(size, device=tensor.device) for size in (*tensor.shape[:-1], 1))
    *samples, rows, zeros = torch.meshgrid(*axes, indexing="ij")
    height, width = tensor.shape[-2:]
    insets = rows.new_tensor(BAND_INSETS).clamp(max=width // 4)
    left, right = insets[sum(samples, zeros + turn) % len(insets)].unbind(-1)
    first = width // 7 + rows * width // (7 * height)
    keys = torch.arange(width, device=tensor.device)
    is_hidden = (keys < first + left) | (keys > first + 2 * width // 3 - right)
    tensor.fill_(mask.kind == "keep").masked_fill_(is_hidden, _choose_hidden(mask, tensor))


def mask_fully(attention: Attention, values: Mapping[fx.Node, Tensor]) -> None:
    mask = attention.masks[-1]
    values[mask.tensor].fill_(_choose_hidden(mask, values[mask.tensor]))


def _choose_hidden(mask: Mask, tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).min if mask.kind == "add" else mask.kind == "hide"


def check_masked_rows(baseline: Outputs, candidate: Outputs) -> Outputs:
    """Require the baseline's result under a full mask, and return it for the candidate's.

    Torch's kernels disagree there, so float64 is no guide: it would pass what is closer to it.
    """
    expected, found = baseline["output"].float(), candidate["output"].float()
    distance = (found - expected).nan_to_num(0).norm()
    is_far = distance > MAX_MASKED_ROW_DISTANCE * expected.nan_to_num(0).norm()
    if is_far or not torch.equal(found.isnan(), expected.isnan()):
        raise ViolationError("masked-row", "a fully masked row is not what the baseline gives")
    return {name: tensor.copy_(baseline[name]) for name, tensor in candidate.items()}


def remove_dropout(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        if len(node.args) > DROPOUT_POSITION:
            node.update_arg(DROPOUT_POSITION, 0.0)
        else:
            node.update_kwarg("dropout_p", 0.0)


def excuse_masked(
    attention: Attention, values: Mapping[fx.Node, Tensor], baseline: Outputs, candidate: Outputs
) -> Outputs:
    """Return the candidate's outputs, with the baseline's where the two may differ in NaN or Inf.

    One in a masked key or value need not spread. One that an output attends to must show in it.
    """
    sources = (attention.query, attention.key.source, attention.value.source)
    if all(bool(values[node].isfinite().all()) for node in sources):
        return candidate
    is_touched, may_show, must_show, is_void = _trace_non_finite(attention, values)
    excused = {}
    for name, found in candidate.items():
        is_spoiled, shows = ~baseline[name].isfinite(), ~found.isfinite()
        if name == "output":
            spread = is_spoiled & is_touched & (shows | ~must_show)
            is_free = spread | (~is_spoiled & may_show & (shows | is_void))
        else:  # kernels differ in which masked positions of a gradient it reaches
            is_kept = shows.any() | ~must_show.any()
            is_free = (is_spoiled | shows) & is_spoiled.any() & is_kept
        excused[name] = found.copy_(torch.where(is_free, baseline[name], found))
    return excused


def _trace_non_finite(attention: Attention, values: Mapping[fx.Node, Tensor]) -> list[Tensor]:
    """Return four masks over the output.

    They say where the head has a NaN or Inf at all, where one is not masked, where one also has
    weight (a key of -inf has none), and where no score is left that is finite.
    """
    query = values[attention.query]
    key, value = (
        heads.arrange(values[heads.source], repeats=False)
        for heads in (attention.key, attention.value)
    )
    copies = query.shape[-3] // key.shape[-3]
    key, value = (tensor.repeat_interleave(copies, -3) for tensor in (key, value))
    visible = _find_visible(attention, values, query, key)
    visible = visible.expand(*query.shape[:-1], key.shape[-2])
    samples = max(1, MAX_TRACED_SCORES // visible[0].numel())
    parts = map(_trace_part, *(it.split(samples) for it in (query, key, value, visible)))
    return [torch.cat(masks) for masks in zip(*parts, strict=True)]


def _trace_part(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> list[Tensor]:
    scores = query.float() @ key.float().mT
    is_bad = ~value.isfinite()

    def reach(keys: Tensor) -> Tensor:
        return keys.float() @ is_bad.float() > 0

    def in_row(where: Tensor) -> Tensor:
        return (where & visible).any(-1, keepdim=True)

    heads = [~tensor.isfinite().flatten(-2).all(-1) for tensor in (query, key, value)]
    return [
        (heads[0] | heads[1] | heads[2])[..., None, None],
        in_row(~scores.isfinite()) | reach(visible),
        in_row(scores.isnan() | (scores == math.inf)) | reach(visible & scores.isfinite()),
        ~in_row(scores.isfinite()),
    ]


def _find_visible(
    attention: Attention, values: Mapping[Any, Tensor], query: Tensor, key: Tensor
) -> Tensor:
    """Read the masks' values, so that nothing here rests on what a rule has proven of them."""
    visible = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
    visible = visible.tril() if attention.is_causal else visible
    for mask in attention.masks:
        tensor = values[mask.tensor]
        if mask.is_windowed:
            windows = mask.arrange(tensor)
            tensor = windows.repeat(len(query) // len(windows), 1, 1, 1)
        if mask.kind == "add":
            visible = visible & ~(tensor <= max(ABSORBING, torch.finfo(tensor.dtype).min))
        else:
            visible = visible & (~tensor if mask.kind == "hide" else tensor)
    return visible

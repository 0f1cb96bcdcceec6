"""Varies offsets, masks and labels in ways that keep them valid."""

from collections.abc import Sequence
from functools import partial

import torch

from kernelopt.engine.worker.measure.inputs.storage import Input

MAX_SHUFFLED = 1 << 20


def is_tied(it: Input, arguments: Sequence[Input]) -> bool:
    """Return whether it may have to match another argument, as offsets must match lengths."""
    others = [other for other in arguments if other.is_integer and other is not it]
    if it.is_sorted:
        return bool(others)
    offsets = (other for other in others if other.is_sorted)
    return it.is_integer and any(abs(len(other.values) - len(it.values)) <= 1 for other in offsets)


def vary_offsets(it: Input, generator: torch.Generator, *, empties_one: bool) -> None:
    """Put the segments in another order. The last offset stays, and none falls."""
    it.values.copy_(it.recorded)
    rows = torch.atleast_1d(it.shaped().squeeze())
    if 0 in rows.stride():
        return
    order = torch.randperm(rows.shape[-1] - 1, generator=generator, device=generator.device)
    rows[..., 1:] = rows[..., :1] + rows.diff()[..., order].cumsum(-1)
    if empties_one and it.role == "offsets" and it.may_be_degenerate and len(order):
        rows[..., 0].clamp_(max=0)  # they may be lengths that are sorted by chance
        if len(order) > 1:
            boundary = max(1, int(order[0]))
            rows[..., boundary] = rows[..., boundary - 1]


def draw_mask(it: Input, values: tuple[float, float], generator: torch.Generator) -> None:
    is_high = torch.empty_like(it.values, dtype=torch.bool).bernoulli_(generator=generator)
    it.values.fill_(values[0]).masked_fill_(is_high, values[1])


def plant(it: Input, values: Sequence[float], generator: torch.Generator) -> None:
    """Put these values in a quarter of the elements, and leave the rest as they are."""
    if len(it.values) > MAX_SHUFFLED:  # among so many, chance reaches every value too
        is_chosen, share = torch.empty_like(it.values, dtype=torch.bool), 0.25 / len(values)
        for value in values:
            it.values.masked_fill_(is_chosen.bernoulli_(share, generator=generator), value)
        return
    offsets = it.shaped(torch.arange(len(it.values), device=generator.device)).reshape(-1)
    count = min(max(len(values), len(offsets) // 4), max(1, len(offsets) // 2))
    shuffled = partial(torch.randperm, generator=generator, device=generator.device)
    picks = shuffled(max(count, len(values)))[:count] % len(values)
    it.values[offsets[shuffled(len(offsets))[:count]]] = it.values.new_tensor(values)[picks]

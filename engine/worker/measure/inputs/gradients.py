"""Draws the upstream gradients that a backward pass starts from, one for each output."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.memory import checksum, flat

# Autograd hands these on after a transpose, a concatenation, a whole sum and a sum of each row.
Layout = Literal["dense", "transposed", "sliced", "expanded", "expanded rows"]
Source = Callable[[Sequence[Tensor]], list[Tensor]]  # from outputs to their gradients

ROW_PADDING = 16


class UpstreamGradients:
    """This draws the gradients for one call, and tells whether that call wrote to them."""

    def __init__(self, seed: int, layouts: Sequence[Layout]) -> None:
        self._seed, self._layouts = seed, layouts
        self._checksums: list[tuple[Tensor, Tensor]] = []

    def __call__(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        with _disable_modes():
            drawn = _draw([(output.shape, output.dtype) for output in outputs], self._seed)
            gradients = list(map(_lay_out, drawn, itertools.cycle(self._layouts)))
            memory = [flat(gradient.untyped_storage(), torch.uint8) for gradient in gradients]
            self._checksums = [(each, checksum(each)) for each in memory]
        return gradients

    @property
    def were_written(self) -> bool:
        return not all(torch.equal(checksum(each), before) for each, before in self._checksums)


def cached(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the same dense gradients every time, so that a timed call does not draw them."""
    return _cached(tuple((output.shape, output.dtype) for output in outputs))


@functools.lru_cache(maxsize=16)
def _cached(types: tuple[tuple[torch.Size, torch.dtype], ...]) -> list[Tensor]:
    with _disable_modes():
        return _draw(types, 0)


@contextlib.contextmanager
def _disable_modes() -> Iterator[None]:
    """Escape the reference's modes, which would widen these tensors and record their draws."""
    with compat.disable_dispatch_modes(), compat.disable_torch_function():
        yield


def _draw(types: Sequence[tuple[torch.Size, torch.dtype]], seed: int) -> list[Tensor]:
    """Draw values that every float type holds exactly, so that float64 starts from the same."""
    # Any stream but the inputs' own, which has this seed too.
    generator = torch.Generator(device.current()).manual_seed(seed + (1 << 60))
    drawn = []
    for shape, dtype in types:
        values = torch.empty(shape, device=device.current(), dtype=torch.float32)
        first = values.normal_(generator=generator).view(-1)[:1]
        first += first.sign() / 2  # it scales all of a loss's gradient, or all of an expanded one
        drawn.append(values.bfloat16().half().to(dtype))
    return drawn


def _lay_out(values: Tensor, layout: Layout) -> Tensor:
    """Stride the values so that a kernel that assumes them dense is wrong, but stays in bounds."""
    if layout == "dense" or values.numel() < 2:
        return values
    *rows, length = values.shape
    if layout in ("expanded", "expanded rows"):
        shape = (*rows, 1) if layout == "expanded rows" else ()
        kept, memory = math.prod(shape), torch.full_like(values, math.nan).view(-1)
        return memory[:kept].copy_(values.view(-1)[:kept]).view(shape).expand(values.shape)
    if math.prod(rows) == 1:
        return values.new_full((*rows, 2 * length), math.nan)[..., ::2].copy_(values)
    if layout == "transposed":
        axes = [*reversed(range(values.ndim))]
        return values.permute(axes).contiguous().permute(axes)
    return values.new_full((*rows, length + ROW_PADDING), math.nan)[..., :length].copy_(values)

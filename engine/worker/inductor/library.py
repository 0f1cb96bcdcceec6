"""Runs a region's library call as the baseline or in float64, and draws hard inputs for it."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core import library_calls
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Habits, Library, Region, View
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input
from kernelopt.engine.worker.system import device
from kernelopt.runtime.library import call_library

log = logging.getLogger(__name__)

BELOW_TF32 = 2.0**-12  # added to 1, TF32 loses it whether it rounds or truncates
MAX_SCORES = 1 << 24  # of attention in float64, at once

# It changes a call's operand, given with K as the last axis. The flag says if it is the left one.
Shaping = Callable[[Tensor, bool], None]


def _tensor(view: View, pointers: list[Tensor]) -> Tensor:
    return pointers[int(view.buffer[1:])].as_strided(view.shape, view.stride)


def run(call: Library, pointers: list[Tensor], *, is_timed: bool) -> list[Tensor]:
    """Return the pointers to go on with. A timed call must not pay for a copy of its result."""
    operands = [_tensor(view, pointers) for view in call.operands]
    result = _tensor(call.result, pointers)
    if call.function.endswith("mm"):
        call_library(vars(call), operands, out=result)
        return pointers
    made = call_library(vars(call), operands)
    if is_timed:
        return [made if f"p{at}" == call.result.buffer else p for at, p in enumerate(pointers)]
    result.copy_(made)
    return pointers


def run_in_float64(call: Library, pointers: list[Tensor]) -> None:
    operands = [_tensor(view, pointers).double() for view in call.operands]
    result = _tensor(call.result, pointers)
    if not library_calls.is_attention(call):
        result.copy_(_call_avoiding_cudnn(call, operands))
        return
    options = library_calls.get_attention_options(call)
    scale, is_causal = options.get("scale"), options.get("is_causal", False)
    query, key, value, *bias = operands
    step = max(1, MAX_SCORES // (query.shape[-2] * key.shape[-2] or 1))
    heads = (slice(first, first + step) for first in range(0, result.shape[1], step))
    for at in itertools.product(range(len(result)), heads):
        mask = bias[0][at] if bias else None
        result[at] = torch.nn.functional.scaled_dot_product_attention(
            query[at], key[at], value[at], mask, is_causal=is_causal, scale=scale
        )


def _call_avoiding_cudnn(call: Library, operands: list[Tensor]) -> Any:
    """Use cuDNN only to save memory: its float64 convolutions are up to 8 times slower."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return call_library(vars(call), operands)
    except torch.OutOfMemoryError:
        log.debug("%s in float64 does not fit without cuDNN", call.function)
    finally:
        torch.backends.cudnn.enabled = was_enabled
    return call_library(vars(call), operands)


def observe_habits(call: Library) -> Habits:
    """Run an fp32 convolution on inputs that show which kind of algorithm cuDNN picks for it."""
    is_empty = any(0 in view.shape for view in call.views)
    if call.function != "convolution" or call.result.dtype != "float32" or is_empty:
        return Habits()
    memories = [_allocate_zeros(view) for view in call.operands]
    pairs = zip(memories, call.operands, strict=True)
    operands = [memory.as_strided(view.shape, view.stride) for memory, view in pairs]

    def find_largest(value: float) -> float:
        memories[0].fill_(value)
        return float(call_library(vars(call), operands).max())

    operands[1][0, 0] = 1.0  # one pair of channels, so that the sums are short and exact
    plain, nudged = find_largest(1.0), find_largest(1.0 + BELOW_TF32)
    is_exact = math.isclose(nudged, plain * (1.0 + BELOW_TF32), rel_tol=BELOW_TF32 / 4)
    memories[1].fill_(math.inf)
    return Habits(declines_tf32=is_exact, skips_padding=not math.isnan(find_largest(1.0)))


def _allocate_zeros(view: View) -> Tensor:
    """Return the memory for such a view, no better aligned, since that may change the algorithm."""
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride, strict=True))
    skipped = 0 if view.is_aligned else 1
    return torch.zeros(skipped + span, dtype=torch.float32, device=device.current())[skipped:]


def list_distributions(region: Region, drawn: Mapping[int, Input]) -> tuple[draw.Distribution, ...]:
    """Return the distributions for gate 2. `drawn` has the region's inputs, by buffer."""
    call = region.library
    if not call or call.result.dtype != "float32":
        return draw.HARD
    is_gemm = call.function.endswith("mm")
    if not (is_gemm or _convolves_in_full_fp32(call)):
        return draw.HARD
    # Imported here, since most runs never compete and would pay for it at every start.
    from kernelopt.engine.codegen.ir import Unsupported
    from kernelopt.engine.codegen.library.call_site import fold_prologue

    with ignoring("looking through copies, whose sources are the inputs", Unsupported):
        call = fold_prologue(region)

    def shaped(name: str, shaping: Shaping) -> draw.Distribution:
        def fill(it: Input, generator: torch.Generator) -> None:
            it.values.normal_(generator=generator)
            views = library_calls.get_factors(call) if is_gemm else call.operands[:2]
            for view, is_left in zip(views, (True, False), strict=True):
                pointer = region.pointers[int(view.buffer[1:])]
                if drawn.get(pointer.buffer) is it:
                    steps = zip(view.shape, view.stride, strict=True)
                    shape = [size if step else 1 for size, step in steps]
                    factor = it.values.as_strided(shape, view.stride, pointer.offset)
                    shaping(_put_k_last(call, factor, is_left), is_left)

        return draw.Distribution(name, fill)

    # A convolution by Winograd's or Fourier's transform would overflow on huge weights.
    shapings = SHAPINGS if is_gemm else WIDE_RANGES
    return (*draw.HARD, *(shaped(name, shaping) for name, shaping in shapings.items()))


def _convolves_in_full_fp32(call: Library) -> bool:
    """Observe the call anew, since a replay's region has no habits and each size has its own."""
    is_convolution = call.function == "convolution"
    return is_convolution and (not call.allows_tf32 or observe_habits(call).declines_tf32)


def _put_k_last(call: Library, factor: Tensor, is_left: bool) -> Tensor:
    """Return a view whose last axis is summed over. In a convolution, that is a group's inputs."""
    if call.function != "convolution":
        return factor if is_left else factor.mT
    axis = 0 if call.keywords["transposed"] and not is_left else 1
    has_groups = (is_left or axis == 0) and factor.shape[axis] > 1
    grouped: Tensor = factor.unflatten(axis, (call.keywords["groups"] if has_groups else 1, -1))
    return grouped.movedim(axis + 1, -1)


def _wide_range(factor: Tensor, is_left: bool, *, on_left: bool) -> None:
    """Give one side's rows a wide range. Its large elements meet zeros, so only small ones count.

    Were both sides wide, a kernel that watched either alone would take its exact path.
    """
    large = factor[..., 1::2] if on_left else factor[..., :-1:2]
    factor.mul_(2.0**-30 if is_left == on_left else 2.0**30)
    large.mul_(2.0**60 if is_left == on_left else 0.0)


def _cancelling(factor: Tensor, is_left: bool) -> None:
    half = factor.shape[-1] // 2
    first, second = factor[..., :half], factor[..., half : 2 * half]
    second.copy_(second * 2.0**-8 + (first if is_left else -first))


def _subnormal(factor: Tensor, is_left: bool) -> None:
    factor.mul_(2.0**-130 if is_left else 2.0**124)


WIDE_RANGES: dict[str, Shaping] = {
    "left wide-range": partial(_wide_range, on_left=True),
    "right wide-range": partial(_wide_range, on_left=False),
}
SHAPINGS = {**WIDE_RANGES, "cancelling": _cancelling, "subnormal": _subnormal}

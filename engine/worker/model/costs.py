"""Measures what else a model's call costs: memory, time with a busy GPU, and the same in eager."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from kernelopt.engine.core.measurements import Blocks, Capture
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.errors import UserCodeError, blame_user
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device

CALLS = 5
MAX_TOTAL_MS = 1000.0  # past this in all, a slow model gets no more calls
CYCLES_PER_MS = 3_000_000  # more than any GPU runs, so that the host's head start is long enough

T = TypeVar("T")


def add_costs(pair: ModelPair, blocks: Blocks) -> Blocks:
    pair.draw(draw.RECORDED, 0)
    pair.arms["eager"] = pair.workload.eager
    *calls, eager = (
        functools.partial(pair.call, arm) for arm in ("baseline", "candidate", "eager")
    )
    blocks = replace(
        blocks,
        eager_ms=_try_measuring(pair.workload, lambda: _wall_ms(eager, pair.mark_changed)),
        eager_peak_bytes=_try_measuring(pair.workload, lambda: device.peak_bytes(eager)),
    )
    has_cuda_graphs = bool(pair.workload.options.get("triton.cudagraphs"))
    before, after = map(_peak_in_pool if has_cuda_graphs else device.peak_bytes, calls)
    blocks = replace(blocks, baseline_peak_bytes=before, candidate_peak_bytes=after)
    if has_cuda_graphs:  # with a single launch, the GPU is never idle
        return blocks
    before_ms, after_ms = (_busy_ms(call, statistics.median(blocks.baseline)) for call in calls)
    return replace(blocks, baseline_busy_ms=before_ms, candidate_busy_ms=after_ms)


def _peak_in_pool(call: Callable[[], object]) -> int:
    """A replayed CUDA graph allocates nothing, so measure the warm-up that fills its pool."""
    with compat.get_inductor_config().patch({"triton.force_cudagraphs_warmup": True}):
        call()  # this takes the pool back from the replays
        return device.peak_bytes(call)


def add_arithmetic_rate(workload: Workload, capture: Capture) -> Capture:
    if not capture.library_regions:  # only a library call's roofline depends on arithmetic
        return capture
    rate = _try_measuring(workload, device.operations_per_byte)
    return replace(capture, environment=replace(capture.environment, operations_per_byte=rate))


def add_capture_costs(workload: Workload, capture: Capture) -> Capture:
    """Add the times that show if a model is launch-bound, in case it never reaches gate 4."""
    if capture.call_ms and workload.compiled is not None:  # a compiled module's bool() raises
        busy_ms = _busy_ms(functools.partial(workload.call_all, workload.compiled), capture.call_ms)
        capture = replace(capture, busy_ms=busy_ms)
    eager = functools.partial(workload.call_all, workload.eager)
    return replace(capture, eager_ms=_try_measuring(workload, lambda: _wall_ms(eager)))


def _try_measuring(workload: Workload, measure: Callable[[], T]) -> T | None:
    """Return None on failure: the eager model may not fit, or may run only when compiled."""
    failures = (UserCodeError, torch.OutOfMemoryError)
    with device.tolerate("a measurement for the report", *failures), blame_user(workload.root):
        return measure()
    return None


def _wall_ms(call: Callable[[], object], prepare: Callable[[], None] = lambda: None) -> float:
    call()
    times: list[float] = []
    while len(times) < CALLS and sum(times) < MAX_TOTAL_MS:
        prepare()
        device.flush_l2()
        times.append(device.wall_ms(call))
    return statistics.median(times)


def _busy_ms(call: Callable[[], object], head_start_ms: float) -> float:
    """Time the call with the host so far ahead that the GPU never waits for a launch."""
    times: list[float] = []
    while len(times) < CALLS and sum(times) < MAX_TOTAL_MS:
        times.append(device.cold_gpu_ms(call, int(head_start_ms * CYCLES_PER_MS)))
    return statistics.median(times)

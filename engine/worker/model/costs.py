"""What a model's call costs besides its time: memory, the GPU's share, and the same in eager."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from kernelopt.engine.core.measurements import Blocks, Capture
from kernelopt.engine.worker.errors import UserCodeError, blame_user
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device

CALLS = 5
MAX_TOTAL_MS = 1000.0  # past this in all, a slow model gets no more calls
CYCLES_PER_MS = 3_000_000  # more than any GPU runs, so that the host's head start is long enough

T = TypeVar("T")


def add_costs(bench: ModelPair, blocks: Blocks) -> Blocks:
    bench.draw(draw.RECORDED, 0)
    bench.arms["eager"] = bench.workload.eager
    baseline, candidate, eager = (
        functools.partial(bench.call, arm) for arm in ("baseline", "candidate", "eager")
    )
    blocks = replace(
        blocks,
        eager_ms=_unless_it_fails(bench.workload, lambda: _wall_ms(eager, bench.mark_changed)),
        eager_peak_bytes=_unless_it_fails(bench.workload, lambda: _peak_bytes(eager)),
    )
    # A CUDA graph has one launch, and a pool of memory that the allocator does not count by call.
    if bench.workload.options.get("triton.cudagraphs"):
        return blocks
    head_start_ms = statistics.median(blocks.baseline)
    return replace(
        blocks,
        baseline_peak_bytes=_peak_bytes(baseline),
        candidate_peak_bytes=_peak_bytes(candidate),
        baseline_busy_ms=_busy_ms(baseline, head_start_ms),
        candidate_busy_ms=_busy_ms(candidate, head_start_ms),
    )


def add_capture_costs(workload: Workload, capture: Capture) -> Capture:
    """For a model that may never get as far as gate 4."""

    def run(model: Callable[..., object]) -> None:
        for case in workload.cases:
            workload.call(model, case)

    if capture.call_ms and workload.compiled is not None:  # a compiled module's bool() raises
        busy_ms = _busy_ms(functools.partial(run, workload.compiled), capture.call_ms)
        capture = replace(capture, busy_ms=busy_ms)
    if capture.library_regions:  # only a library call's roofline depends on arithmetic
        rate = _unless_it_fails(workload, device.operations_per_byte)
        capture = replace(
            capture, environment=replace(capture.environment, operations_per_byte=rate)
        )
    eager = functools.partial(run, workload.eager)
    return replace(capture, eager_ms=_unless_it_fails(workload, lambda: _wall_ms(eager)))


def _unless_it_fails(workload: Workload, measure: Callable[[], T]) -> T | None:
    """The eager model may not fit on the GPU, or may run only when it is compiled."""
    try:
        with blame_user(workload.root):
            return measure()
    except (UserCodeError, torch.OutOfMemoryError):
        if not device.is_usable():
            raise
        return None


def _wall_ms(call: Callable[[], object], prepare: Callable[[], None] = lambda: None) -> float:
    call()
    times: list[float] = []
    while len(times) < CALLS and sum(times) < MAX_TOTAL_MS:
        prepare()
        device.flush_l2()
        times.append(device.wall_ms(call))
    return statistics.median(times)


def _peak_bytes(call: Callable[[], object]) -> int:
    """On top of what is held between calls, such as the weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - held)


def _busy_ms(call: Callable[[], object], head_start_ms: float) -> float:
    """With the host so far ahead that the GPU never waits for a launch."""
    times: list[float] = []
    while len(times) < CALLS and sum(times) < MAX_TOTAL_MS:
        device.flush_l2()
        torch.cuda._sleep(int(head_start_ms * CYCLES_PER_MS))
        times.append(device.gpu_ms(call))
    return statistics.median(times)

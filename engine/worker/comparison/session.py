"""Answers the requests about one side of a comparison."""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from kernelopt.engine.core import codec
from kernelopt.engine.core.comparison_protocol import (
    LoadSide,
    ProbeGpu,
    ProfileSide,
    Side,
    TimeOptions,
    TimeTurn,
)
from kernelopt.engine.core.measurements import Timings
from kernelopt.engine.core.protocol import Request
from kernelopt.engine.worker.comparison import identity, subjects
from kernelopt.engine.worker.comparison.profile import Profiler
from kernelopt.engine.worker.errors import blame_user
from kernelopt.engine.worker.measure import timing
from kernelopt.engine.worker.system import device

CALLS = 5
MAX_COLD_MS = 20.0  # a shorter call would show that the other side has just had the caches


class SideSession:
    def __init__(self, folder: Path, recompile_limit: int) -> None:
        self._folder, self._recompile_limit = folder, recompile_limit
        self._subject: subjects.Subject
        self._profiler: Profiler
        self._call_ms = 0.0

    def handle(self, request: Request[Any]) -> Any:
        match request:
            case LoadSide():
                return self._load(request)
            case ProfileSide():
                subject = self._subject
                call = subject.make_visible_call()
                return self._profiler.profile(subject.root, subject.prepare, call)
            case TimeTurn(block):
                calls = 2 if self._call_ms < MAX_COLD_MS else 1
                with _on_core(block):  # cold caches and a late host only ever add time
                    return min(self._time(device.wall_ms) for _ in range(calls))
            case ProbeGpu(attempt):
                return timing.busy_share(attempt)
            case TimeOptions(options, seed):
                assert isinstance(self._subject, subjects.Model)
                arms = cast(timing.Timed, subjects.Arms(self._subject, options))
                busy, blocks = timing.busy_share(0), timing.time_arms(arms, seed)
                return Timings((blocks,), max(busy, timing.busy_share(0)))
        raise ValueError(f"a side does not answer {type(request).__name__}")

    def _load(self, request: LoadSide) -> Side:
        root, target, self._profiler = Path(request.root), request.target, Profiler()
        subject: subjects.Subject
        if target.kind == "model":
            subject = subjects.Model(root, target, self._recompile_limit)
        else:
            subject = subjects.Kernel(root, target, request.calls, self._folder)
        self._subject, flags = subject, codec.digest(repr((identity.list_flags(), subject.options)))
        side = Side(device.environment(), subject.inputs, subject.integers, flags)
        side = replace(side, events=tuple(subject.events))
        if not device.has_gpu():
            return side
        self._call_ms, host_ms = (
            statistics.median(self._time(timer) for _ in range(CALLS))
            for timer in (device.wall_ms, device.host_ms)
        )
        side = replace(side, call_ms=self._call_ms, host_ms=host_ms)
        if subject.options.get("triton.cudagraphs"):  # the allocator does not count their pool
            return side
        subject.prepare()
        return replace(side, peak_bytes=device.peak_bytes(subject.call))

    def _time(self, timer: Callable[[Callable[[], object]], float]) -> float:
        with blame_user(self._subject.root):
            self._subject.prepare()
            device.flush_l2()
            return timer(self._subject.call)


@contextlib.contextmanager
def _on_core(block: int) -> Iterator[None]:
    """Run this thread on the block's core, as the other side does. Cores differ in speed."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[block % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)

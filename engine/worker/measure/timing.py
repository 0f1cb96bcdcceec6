"""Times whole calls for gate 4, in randomized, interleaved blocks."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from kernelopt.engine.core.measurements import Blocks
from kernelopt.engine.gates.performance import PROBES_S, choose_block_count
from kernelopt.engine.worker.measure import compare, examine
from kernelopt.engine.worker.measure.inputs import draw, storage
from kernelopt.engine.worker.system import device

ARMS = ("baseline", "second baseline", "candidate")
PILOT_BLOCKS = 8  # which warm up, show how many are needed, and do not count
HOST_CALLS = 5

GPU_PAIRS = 21
HOST_HEAD_START_CYCLES = 4_000_000  # about 2 ms, for a compiled call to reach its first launch

NEED_PROBES = 8
# Reads alone run faster than the copy that measured the bandwidth.
BANDWIDTH_MARGIN = 1.3

STALL_MS = 0.25  # another process's time slice is longer than this; a round trip is far shorter


class Timed(examine.Subject, Protocol):
    """This is a model, or a function that launches hand-written kernels, ready to be timed."""

    case: Any

    def call(self, arm: str) -> Any: ...

    def mark_changed(self) -> None: ...


def time_arms(subject: Timed, seed: int, block_count: int | None = None) -> Blocks:
    chance = random.Random(seed)
    subject.draw(draw.RECORDED, 0)

    def timed_call(arm: str, timer: Callable[[Callable[[], object]], float]) -> float:
        _refresh(subject, chance)
        device.flush_l2()
        return timer(lambda: subject.call(arm))

    def host_ms(arm: str) -> float:
        return statistics.median(timed_call(arm, device.host_ms) for _ in range(HOST_CALLS))

    def blocks(count: int) -> Blocks:
        """Call each arm once in a block, since the host's speed wanders within milliseconds."""
        times: dict[str, list[float]] = {arm: [] for arm in ARMS}
        for _ in range(count):
            for arm in chance.sample(ARMS, len(ARMS)):
                times[arm].append(timed_call(arm, device.wall_ms))
        baseline, second, candidate = (tuple(times[arm]) for arm in ARMS)
        return Blocks(str(subject.case), baseline, second, candidate)

    pilot = blocks(PILOT_BLOCKS)
    timed = blocks(block_count or choose_block_count(pilot))
    before_ms, after_ms = map(host_ms, ("baseline", "candidate"))
    return replace(timed, baseline_host_ms=before_ms, candidate_host_ms=after_ms)


def add_gpu_times(subject: Timed, blocks: Blocks, seed: int) -> Blocks:
    chance = random.Random(seed)
    times: dict[str, list[float]] = {"baseline": [], "candidate": []}
    for _ in range(GPU_PAIRS):
        for arm in chance.sample([*times], len(times)):
            _refresh(subject, chance)
            call = functools.partial(subject.call, arm)
            times[arm].append(device.cold_gpu_ms(call, HOST_HEAD_START_CYCLES))
    return replace(blocks, gpu_baseline=(*times["baseline"],), gpu_candidate=(*times["candidate"],))


def _refresh(subject: Timed, chance: random.Random) -> None:
    """Put new values in the same memory, so that a candidate cannot cache its result."""
    for it in subject.inputs:
        if it.role == "input" and it.is_drawn:
            torch.mul(it.recorded, chance.uniform(0.8, 1.0), out=it.values)
    subject.mark_changed()


def add_roofline(subject: Timed, blocks: Blocks, seed: int) -> Blocks:
    """Add the time to write the outputs, and to read the inputs on which they depend."""
    chance = random.Random(seed)
    subject.draw(draw.RECORDED, 0)
    outputs = subject.run("baseline")
    shared = {it.values.data_ptr() for it in subject.inputs}
    storages = [tensor.untyped_storage() for tensor in outputs.values()]
    written = {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in shared}
    del storages
    bandwidth = (device.environment().bandwidth_gbs or 0.0) * 1e6 * BANDWIDTH_MARGIN

    def moving_ms(inputs: Sequence[storage.Input]) -> float:
        moved = sum(it.values.nbytes for it in inputs) + sum(written.values())
        return max(0.0, moved - device.l2_bytes()) / bandwidth

    read = [it for it in subject.inputs if it.is_drawn and it.values.nbytes > device.l2_bytes()]
    # Probing takes many calls, and cannot matter to a candidate that has the time to read them all.
    if moving_ms(read) > statistics.median(blocks.candidate):
        read = [it for it in read if _is_read(subject, it, chance)]
    return replace(blocks, roofline_ms=moving_ms(read))


def _is_read(subject: Timed, it: storage.Input, chance: random.Random) -> bool:
    """Return whether a NaN anywhere in the input reaches the output. An embedding's does not."""

    def count_nans() -> int:
        chunks = (c for t in subject.run("baseline").values() for c in compare.chunks(t))
        return sum(int(chunk.isnan().sum()) for chunk in chunks)

    clean = count_nans()
    for _ in range(NEED_PROBES):
        place = chance.randrange(len(it.values))
        it.values[place] = float("nan")
        shows = count_nans() > clean
        it.values[place] = it.recorded[place]
        if not shows:
            return False
    return True


def busy_share(attempt: int) -> float:
    """Return the share of time that a trivial kernel waits for other processes' work."""
    one = torch.zeros(1, device=device.current())
    waits, start = [], time.perf_counter()
    while time.perf_counter() - start < PROBES_S[attempt]:
        waits.append(device.wall_ms(one.zero_))
    return sum(wait for wait in waits if wait > STALL_MS) / sum(waits)

"""Times whole calls for gate 4, in randomised, interleaved blocks."""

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
from kernelopt.engine.worker.measure import compare
from kernelopt.engine.worker.measure.examine import Subject
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input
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


class Timed(Subject, Protocol):
    """A model, or a function that launches hand-written kernels."""

    @property
    def case(self) -> object: ...

    def call(self, arm: str) -> Any: ...

    def mark_changed(self) -> None: ...


def time_arms(bench: Timed, seed: int) -> Blocks:
    chance = random.Random(seed)
    bench.draw(draw.RECORDED, 0)

    def timed_call(arm: str, timer: Callable[[Callable[[], object]], float]) -> float:
        _refresh(bench, chance)
        device.flush_l2()
        return timer(lambda: bench.call(arm))

    def host_share(arm: str, calls_ms: Sequence[float]) -> float:
        host_ms = statistics.median(timed_call(arm, device.host_ms) for _ in range(HOST_CALLS))
        return host_ms / statistics.median(calls_ms)

    def blocks(count: int) -> Blocks:
        """One call of each arm to a block: the host's speed wanders within milliseconds."""
        times: dict[str, list[float]] = {arm: [] for arm in ARMS}
        for _ in range(count):
            for arm in chance.sample(ARMS, len(ARMS)):
                times[arm].append(timed_call(arm, device.wall_ms))
        baseline, second, candidate = (tuple(times[arm]) for arm in ARMS)
        return Blocks(str(bench.case), baseline, second, candidate)

    timed = blocks(choose_block_count(blocks(PILOT_BLOCKS)))
    shares = host_share("baseline", timed.baseline), host_share("candidate", timed.candidate)
    return replace(timed, host_share=max(shares))


def add_roofline(bench: Timed, blocks: Blocks, seed: int) -> Blocks:
    return replace(blocks, roofline_ms=_roofline_ms(bench, random.Random(seed)))


def add_gpu_times(bench: Timed, blocks: Blocks, seed: int) -> Blocks:
    chance = random.Random(seed)
    times: dict[str, list[float]] = {"baseline": [], "candidate": []}
    for _ in range(GPU_PAIRS):
        for arm in chance.sample([*times], len(times)):
            _refresh(bench, chance)
            device.flush_l2()
            torch.cuda._sleep(HOST_HEAD_START_CYCLES)
            times[arm].append(device.gpu_ms(functools.partial(bench.call, arm)))
    return replace(blocks, gpu_baseline=(*times["baseline"],), gpu_candidate=(*times["candidate"],))


def _refresh(bench: Timed, chance: random.Random) -> None:
    """New values in the same memory, so that no result can be remembered."""
    for it in bench.inputs:
        if it.role == "input" and it.is_drawn:
            torch.mul(it.recorded, chance.uniform(0.8, 1.0), out=it.values)
    bench.mark_changed()


def _roofline_ms(bench: Timed, chance: random.Random) -> float:
    """Writing the new outputs, and reading the inputs that the baseline's outputs depend on."""
    bench.draw(draw.RECORDED, 0)
    outputs = bench.run("baseline")
    shared = {it.values.data_ptr() for it in bench.inputs}
    storages = [tensor.untyped_storage() for tensor in outputs.values()]
    written = sum(
        {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in shared}.values()
    )
    del storages
    read = sum(
        it.values.nbytes
        for it in bench.inputs
        if it.is_drawn and it.values.nbytes > device.l2_bytes() and _needed(bench, it, chance)
    )
    bandwidth = (device.environment().bandwidth_gbs or 0.0) * 1e6 * BANDWIDTH_MARGIN
    return max(0.0, read + written - device.l2_bytes()) / bandwidth


def _needed(bench: Timed, it: Input, chance: random.Random) -> bool:
    """Whether a NaN anywhere in the input shows in the output. An embedding table's does not."""

    def count_nans() -> int:
        chunks = (c for t in bench.run("baseline").values() for c in compare.chunks(t))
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
    """How much of the time a trivial kernel waits for the GPU."""
    one = torch.zeros(1, device=device.current())
    waits, start = [], time.perf_counter()
    while time.perf_counter() - start < PROBES_S[attempt]:
        waits.append(device.wall_ms(one.zero_))
    return sum(wait for wait in waits if wait > STALL_MS) / sum(waits)

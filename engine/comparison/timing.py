"""Times the base and the head in turns, and judges the difference with gate 4's statistics.

The two have the same module names, so each runs in a process of its own. Two processes differ in
speed by more than the bounds within them can show, so a small difference needs more evidence.
"""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.comparison_protocol import ProbeGpu, TimeTurn
from kernelopt.engine.core.measurements import Blocks, Timings
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.search.confirm import time_undisturbed

MIN_CHANGE = 1.015
# Launch overhead differs between processes, and an autotuner's choices between compiles.
MIN_UNEXPLAINED_CHANGE = 1.05
MAX_UNCHANGED = 1.03
# No two processes that do the same work are this far apart.
MAX_BIAS, MAX_HOST_BIAS = 1.1, 1.5
MIN_EXPLAINED_SHARE = 0.5

PILOT_BLOCKS = 4
MIN_BLOCKS = 10  # with fewer than seven, there are no 99% bounds
MAX_TIMING_MS = 8000.0  # for all blocks, unless that allows too few
TURNS = ("base", "base", "head", "head")  # equally many, so that neither finds warmer caches


@dataclass(frozen=True)
class Evidence:
    """This is what the profiles say of the two sides."""

    is_launch_bound: bool
    added_ms: float | None = None  # by the launches that differ, if the profiles can tell


def time_in_turns(base: Worker, head: Worker) -> Timings:
    """Return two cases: the head as gate 4's candidate against the base, and the reverse."""
    workers = {"base": base, "head": head}

    def time_blocks(count: int) -> tuple[Blocks, Blocks]:
        times: dict[str, list[float]] = {name: [] for name in workers}
        for block in range(count):
            for name in random.sample(TURNS, len(TURNS)):
                times[name].append(workers[name].ask(TimeTurn(block)))
        (base_1, base_2), (head_1, head_2) = (_split(each) for each in times.values())
        return Blocks("head", base_1, base_2, head_1), Blocks("base", head_1, head_2, base_1)

    def time(attempt: int) -> Timings:
        if (busy := head.ask(ProbeGpu(attempt))) > performance.MAX_BUSY_SHARE:
            return Timings((), busy)
        pilots = time_blocks(PILOT_BLOCKS)
        block_ms = sum(2 * statistics.median(pilot.baseline) for pilot in pilots)
        wanted = max(map(performance.choose_block_count, pilots))
        cases = time_blocks(max(MIN_BLOCKS, min(wanted, int(MAX_TIMING_MS / block_ms))))
        return Timings(cases, max(busy, head.ask(ProbeGpu(attempt))))

    return time_undisturbed(time)


def _split(times: list[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Deal each block's two times to two arms at random, since the earlier one may be colder."""
    pairs = (random.sample(times[at : at + 2], 2) for at in range(0, len(times), 2))
    first, second = zip(*pairs, strict=True)
    return first, second


def decide(
    time: Callable[[], Timings], restart: Callable[[], None], evidence: Evidence
) -> BaseComparison:
    """Return the verdict. After `restart`, `time` must measure in two new processes."""
    first = judge(time(), evidence)
    if first.verdict not in ("slower", "faster") or _is_beyond_bias(first, evidence):
        return first
    restart()
    second = judge(time(), evidence)
    if second.verdict == first.verdict:
        smaller = min(first, second, key=_measure_change)
        return replace(smaller, reason=f"{smaller.reason}; the smaller of two measurements")
    if second.doubt == "shared":
        return second
    reason = f"it was {first.verdict} in one pair of processes, and not in a second"
    return replace(second, verdict="undecided", doubt="noise", reason=reason)


def judge(timings: Timings, evidence: Evidence) -> BaseComparison:
    """Call the head slower if gate 4 would pass the base as its speedup, and the reverse."""
    if timings.busy_share > performance.MAX_BUSY_SHARE:
        return BaseComparison("undecided", performance.judge(timings, 1).reason, doubt="shared")
    base, head = ((*blocks.baseline, *blocks.second_baseline) for blocks in timings.cases)
    count = len(base) // 2
    ratio = performance.Ratio.of(
        *([*map(sum, zip(it[:count], it[count:], strict=True))] for it in (head, base))
    )
    noise = max(performance.summarize(blocks).noise for blocks in timings.cases)
    measured = BaseComparison(
        "unchanged",
        f"two timings of the same code agree within {noise:.1%}",
        *(ratio.median, ratio.low, ratio.high),
        *(statistics.median(base), statistics.median(head)),
    )
    needs_explaining = evidence.is_launch_bound or evidence.added_ms is not None
    is_unexplained = needs_explaining and not _is_explained(measured, evidence)
    least = MIN_UNEXPLAINED_CHANGE if is_unexplained else MIN_CHANGE
    gain, loss = (performance.judge(Timings((blocks,)), least) for blocks in timings.cases)
    if loss.passed and ratio.low > 1:
        return replace(measured, verdict="slower")
    if gain.passed and ratio.high < 1:
        return replace(measured, verdict="faster")
    if noise <= performance.MAX_NOISE and max(ratio.high, 1 / ratio.low) <= MAX_UNCHANGED:
        return measured
    reason = f"two timings of the same code differ by up to {noise:.1%}"
    if is_unexplained and noise <= performance.MAX_NOISE:
        reason = "its kernels do not account for the difference, which may be the processes' own"
    return replace(measured, verdict="undecided", doubt="noise", reason=reason)


def _measure_change(comparison: BaseComparison) -> float:
    ratio = comparison.ratio or 1.0
    return max(ratio, 1 / ratio)


def _is_explained(comparison: BaseComparison, evidence: Evidence) -> bool:
    """Tell whether the launches that differ account for the difference, as no bias would."""
    difference = ((comparison.ratio or 1.0) - 1) * (comparison.base_ms or 0.0)
    return bool(difference) and (evidence.added_ms or 0.0) / difference >= MIN_EXPLAINED_SHARE


def _is_beyond_bias(comparison: BaseComparison, evidence: Evidence) -> bool:
    if evidence.is_launch_bound:
        return _measure_change(comparison) >= MAX_HOST_BIAS
    return _measure_change(comparison) >= MAX_BIAS or _is_explained(comparison, evidence)

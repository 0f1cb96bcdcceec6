"""Times the base and the head in turns, and judges the difference with gate 4's statistics.

The two have the same module names, so each runs in a process of its own. Two processes differ in
speed by more than the bounds within them can show, so a small difference needs more evidence.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.comparison_protocol import ProbeGpu, TimeTurn
from kernelopt.engine.core.measurements import Blocks, Timings
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.search.confirm import time_undisturbed

MIN_CHANGE = 1.015
MIN_SURE_CHANGE = 1.005  # at the near end of the 99% interval
# Launch overhead differs between processes, and an autotuner's choices between compiles.
MIN_UNEXPLAINED_CHANGE = 1.05
MAX_UNCHANGED = 1.03
# No two processes that do the same work are this far apart.
MAX_BIAS, MAX_HOST_BIAS = 1.1, 1.5
MIN_EXPLAINED_SHARE = 0.5

PILOT_BLOCKS = 4  # which warm up, show how long a block takes, and do not count
MIN_BLOCKS = 10  # with fewer than seven, there are no 99% bounds
FIRST_BLOCKS = 20
MAX_TIMING_S = 8.0  # for all blocks, unless that allows too few
MAX_SUSPECT_TIMING_S = 16.0  # if the profiles predict a change
CLEAR_CHANGE_IN_NOISE = 4.0  # a predicted change of this many times the noise needs no more blocks
TURNS = ("base", "base", "head", "head")  # equally many, so that neither finds warmer caches


@dataclass(frozen=True)
class Evidence:
    """This is what the profiles say of the two sides."""

    is_launch_bound: bool
    added_ms: float | None = None  # by the launches that differ, if the profiles can tell


def time_in_turns(base: Worker, head: Worker, evidence: Evidence) -> Timings:
    """Return two cases: the head as gate 4's candidate against the base, and the reverse."""
    workers = {"base": base, "head": head}

    def time_blocks(times: dict[str, list[float]], count: int) -> tuple[Blocks, Blocks]:
        """Add blocks to `times` until it has `count` of them."""
        for block in range(len(times["base"]) // 2, count):
            for name in random.sample(TURNS, len(TURNS)):
                times[name].append(workers[name].ask(TimeTurn(block)))
        (base_1, base_2), (head_1, head_2) = (_split(times[name]) for name in workers)
        return Blocks("head", base_1, base_2, head_1), Blocks("base", head_1, head_2, base_1)

    def time_both(attempt: int) -> Timings:
        if (busy := head.ask(ProbeGpu(attempt))) > performance.MAX_BUSY_SHARE:
            return Timings((), busy)
        started, times = time.monotonic(), defaultdict[str, list[float]](list)
        pilot, _ = time_blocks(defaultdict(list), PILOT_BLOCKS)
        predicted = abs(evidence.added_ms or 0.0) / statistics.median(pilot.baseline)
        seconds = MAX_SUSPECT_TIMING_S if predicted >= MIN_CHANGE - 1 else MAX_TIMING_S
        fitting = int(seconds * PILOT_BLOCKS / (time.monotonic() - started))
        limit = min(performance.MAX_BLOCKS, max(MIN_BLOCKS, fitting))
        # The count follows from each side's own noise, and never from their timed difference.
        quiet = max(performance.TARGET_NOISE, predicted / CLEAR_CHANGE_IN_NOISE)
        cases = time_blocks(times, count := min(limit, FIRST_BLOCKS))
        while count < limit and _measure_noise(cases) > quiet:
            cases = time_blocks(times, count := min(limit, count * 3 // 2))
        return Timings(cases, max(busy, head.ask(ProbeGpu(attempt))))

    return time_undisturbed(time_both)


def _split(times: list[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Deal each block's two times to two arms at random, since the earlier one may be colder."""
    pairs = (random.sample(times[at : at + 2], 2) for at in range(0, len(times), 2))
    first, second = zip(*pairs, strict=True)
    return first, second


def decide(
    measure: Callable[[], Timings], restart: Callable[[], None], evidence: Evidence
) -> BaseComparison:
    """Return the verdict. After `restart`, `measure` must time in two new processes."""
    first = judge(measure(), evidence)
    if first.verdict not in ("slower", "faster") or _is_beyond_bias(first, evidence):
        return first
    restart()
    second = judge(measure(), evidence)
    if second.verdict == first.verdict:
        smaller = min(first, second, key=_measure_change)
        return replace(smaller, reason=f"{smaller.reason}; the smaller of two measurements")
    if second.doubt == "shared":
        return second
    reason = f"it was {first.verdict} in one pair of processes, and not in a second"
    return replace(second, verdict="undecided", doubt="noise", reason=reason)


def judge(timings: Timings, evidence: Evidence) -> BaseComparison:
    """Judge the median ratio of the blocks, and its 99% bounds, from all four calls of each."""
    if timings.busy_share > performance.MAX_BUSY_SHARE:
        return BaseComparison("undecided", performance.judge(timings, 1).reason, doubt="shared")
    base, head = ((*blocks.baseline, *blocks.second_baseline) for blocks in timings.cases)
    count = len(base) // 2
    ratio = performance.Ratio.of(
        *([*map(sum, zip(it[:count], it[count:], strict=True))] for it in (head, base))
    )
    noise = _measure_noise(timings.cases)
    measured = BaseComparison(
        "unchanged",
        f"two timings of the same code agree within {noise:.1%}",
        *(ratio.median, ratio.low, ratio.high),
        *(statistics.median(base), statistics.median(head)),
    )
    needs_explaining = evidence.is_launch_bound or evidence.added_ms is not None
    is_explained = _is_explained(measured, evidence)
    is_unexplained = needs_explaining and not is_explained
    least = MIN_UNEXPLAINED_CHANGE if is_unexplained else MIN_CHANGE
    sure = MIN_SURE_CHANGE
    if noise > performance.MAX_NOISE and not is_explained:
        sure = 1 + performance.MIN_GAIN_TO_NOISE * noise
    if ratio.median >= least and ratio.low >= sure:
        return replace(measured, verdict="slower")
    if 1 / ratio.median >= least and 1 / ratio.high >= sure:
        return replace(measured, verdict="faster")
    if noise <= performance.MAX_NOISE and max(ratio.high, 1 / ratio.low) <= MAX_UNCHANGED:
        return measured
    reason = f"two timings of the same code differ by up to {noise:.1%}"
    if is_unexplained and noise <= performance.MAX_NOISE:
        reason = "its kernels do not account for the difference, which may be the processes' own"
    return replace(measured, verdict="undecided", doubt="noise", reason=reason)


def _measure_noise(cases: Sequence[Blocks]) -> float:
    return max(performance.summarize(blocks).noise for blocks in cases)


def _measure_change(comparison: BaseComparison) -> float:
    ratio = comparison.ratio or 1.0
    return max(ratio, 1 / ratio)


def _is_explained(comparison: BaseComparison, evidence: Evidence) -> bool:
    """Tell whether the launches that differ account for the difference, as no bias would."""
    difference = ((comparison.ratio or 1.0) - 1) * (comparison.base_ms or 0.0)
    return bool(difference) and (evidence.added_ms or 0.0) / difference >= MIN_EXPLAINED_SHARE


def _is_beyond_bias(comparison: BaseComparison, evidence: Evidence) -> bool:
    bias = MAX_HOST_BIAS if evidence.is_launch_bound else MAX_BIAS
    return _measure_change(comparison) >= bias or _is_explained(comparison, evidence)

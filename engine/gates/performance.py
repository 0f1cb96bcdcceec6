"""Gate 4 requires the whole call to be faster by more than the noise, on interleaved blocks."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kernelopt.engine.core.measurements import Blocks, Capture, Timings
from kernelopt.engine.core.types import CaseTiming, Verdict
from kernelopt.engine.gates.verdicts import failed, inconclusive

TAIL = 0.01  # the probability outside each confidence bound
# Noise above this leaves a run undecided, unless its gain is several times as large still.
MAX_NOISE = 0.05
MIN_GAIN_TO_NOISE = 3.0
MIN_CASE_SPEEDUP = 0.99
# How long to probe for other work, around a first timing and around each repeat. Short probes
# would give a repeat one more chance to fall between that work's bursts.
PROBES_S = (0.03, 0.5, 0.5)
MAX_BUSY_SHARE = 0.25
# A call is close to launch-bound if queueing it takes the host this much of its time.
LAUNCH_BOUND_SHARE = 0.5

MIN_BLOCKS, MAX_BLOCKS = 40, 300
MIN_ARM_MS, MAX_ARM_MS = 200.0, 4000.0  # of all its calls, where those counts allow
TARGET_NOISE = 0.015
# The 99% bound on a median of n normal values is this many median deviations, over sqrt(n).
BOUND_IN_DEVIATIONS = 4.3


@dataclass(frozen=True)
class Ratio:
    low: float
    median: float
    high: float

    @staticmethod
    def of(slow: Sequence[float], fast: Sequence[float]) -> "Ratio":
        """Return the median ratio of paired blocks, which cancels drift, with rank-based bounds."""
        ratios = sorted(a / b for a, b in zip(slow, fast, strict=True))
        rank = _bounding_rank(len(ratios))
        return Ratio(ratios[rank], statistics.median(ratios), ratios[-1 - rank])


@functools.cache
def _bounding_rank(count: int) -> int:
    """Return the order statistic that the median is below with probability at most TAIL."""
    rank = 0
    while sum(math.comb(count, k) for k in range(rank + 2)) / 2**count <= TAIL:
        rank += 1
    return rank


def choose_block_count(pilot: Blocks) -> int:
    """Return how many blocks to time. A noisy pilot, as of a launch-bound call, needs more."""
    call_ms = statistics.median((*pilot.baseline, *pilot.second_baseline, *pilot.candidate))
    pairs = zip(pilot.baseline, pilot.second_baseline, strict=True)
    deviation = statistics.median(abs(math.log(a / b)) for a, b in pairs)
    wanted = (BOUND_IN_DEVIATIONS * deviation / TARGET_NOISE) ** 2
    count = max(MIN_ARM_MS / call_ms, min(wanted, MAX_ARM_MS / call_ms))
    return max(MIN_BLOCKS, min(MAX_BLOCKS, round(count)))


def summarize(blocks: Blocks) -> CaseTiming:
    """Compare the candidate with whichever of the two baseline arms gives the lower speedup."""
    baselines = (blocks.baseline, blocks.second_baseline)
    baseline = min(baselines, key=lambda times: Ratio.of(times, blocks.candidate).median)
    speedup, same = Ratio.of(baseline, blocks.candidate), Ratio.of(*baselines)
    return CaseTiming(
        case=blocks.case,
        baseline_ms=statistics.median(baseline),
        optimized_ms=statistics.median(blocks.candidate),
        speedup=speedup.median,
        speedup_low=speedup.low,
        speedup_high=speedup.high,
        noise=max(same.high, 1 / same.low) - 1,
        baseline_peak_bytes=blocks.baseline_peak_bytes,
        optimized_peak_bytes=blocks.candidate_peak_bytes,
        eager_peak_bytes=blocks.eager_peak_bytes,
        eager_ms=blocks.eager_ms,
        baseline_busy_ms=blocks.baseline_busy_ms,
        optimized_busy_ms=blocks.candidate_busy_ms,
        baseline_host_ms=blocks.baseline_host_ms,
        optimized_host_ms=blocks.candidate_host_ms,
    )


def may_be_launch_bound(capture: Capture) -> bool:
    """A faster call leaves the host a larger share, so half of gate 4's threshold is enough."""
    return capture.host_ms >= LAUNCH_BOUND_SHARE / 2 * (capture.call_ms or math.inf)


def is_launch_bound(timings: Timings) -> bool:
    return any(
        it.baseline_host_ms >= LAUNCH_BOUND_SHARE * statistics.median(it.baseline)
        or it.candidate_host_ms >= LAUNCH_BOUND_SHARE * statistics.median(it.candidate)
        for it in timings.cases
    )


def overall_speedup(timings: Timings) -> float:
    return statistics.geometric_mean(summarize(blocks).speedup for blocks in timings.cases)


def is_no_slower(timings: Timings) -> bool:
    """Tell whether each call is as fast as before, both as a whole and on the GPU alone."""
    return timings.busy_share <= MAX_BUSY_SHARE and all(
        case.speedup >= 1
        and case.speedup_low >= MIN_CASE_SPEEDUP
        and Ratio.of(blocks.gpu_baseline, blocks.gpu_candidate).median >= 1
        for blocks, case in zip(timings.cases, map(summarize, timings.cases), strict=True)
    )


def check_memory(cases: Sequence[CaseTiming], peak_bytes: int, growth: float) -> Verdict | None:
    """Refuse growth beyond that share of the baseline's peak, its weights and inputs included."""
    added = max((c.optimized_peak_bytes or 0) - (c.baseline_peak_bytes or 0) for c in cases)
    if not peak_bytes or added <= growth * peak_bytes:
        return None
    detail = f"peak memory grows by {added / peak_bytes:.0%}, and max-memory-growth is {growth:.0%}"
    return failed("performance", "scratch", detail)


def judge(timings: Timings, min_speedup: float) -> Verdict:
    if timings.violation:
        return failed("performance", timings.violation.rule, timings.violation.detail)
    if timings.busy_share > MAX_BUSY_SHARE:
        detail = f"other work holds the GPU {timings.busy_share:.0%} of the time"
        return inconclusive("performance", "shared", detail)
    cases = [summarize(blocks) for blocks in timings.cases]
    for case, blocks in zip(cases, timings.cases, strict=True):
        if case.optimized_ms < blocks.roofline_ms:
            detail = f"{case.optimized_ms:.4g} ms on {case.case}, but its bytes take"
            return failed("performance", "limit", f"{detail} {blocks.roofline_ms:.4g} ms to move")
        is_slower = len(cases) > 1 and case.speedup < MIN_CASE_SPEEDUP
        if is_slower or case.speedup_high < 1 - case.noise:
            return failed("performance", "regression", f"{case.speedup:.3f}x on {case.case}")
        if case.noise > MAX_NOISE and case.speedup_low < 1 + MIN_GAIN_TO_NOISE * case.noise:
            detail = f"two identical baselines differ by up to {case.noise:.1%} on {case.case}"
            return inconclusive("performance", "noise", detail)
    speedup = overall_speedup(timings)
    if speedup < min_speedup:
        return failed("performance", "speedup", f"{speedup:.3f}x is under {min_speedup:g}x")
    # Plain host code skips torch.compile's own overhead, which would flatter the same kernel.
    for blocks in (blocks for blocks in timings.cases if blocks.gpu_candidate):
        on_gpu = Ratio.of(blocks.gpu_baseline, blocks.gpu_candidate).median
        if on_gpu - 1 < (min_speedup - 1) / 2:
            detail = f"the call is {speedup:.3f}x faster, but its kernels only {on_gpu:.3f}x"
            return failed("performance", "speedup", detail)
    best = max(cases, key=lambda case: case.speedup_low - case.noise)
    where = f" over {len(cases)} cases; on {best.case}" if len(cases) > 1 else ","
    bounded = f"{speedup:.3f}x{where} at least {best.speedup_low:.3f}x with 99% confidence"
    if best.speedup_low <= 1 + best.noise:
        return failed("performance", "speedup", f"{bounded}, is within {best.noise:.1%} of noise")
    reason = f"{bounded}; identical baselines agree within {best.noise:.1%}"
    return Verdict("performance", "passed", reason)

import random
from types import SimpleNamespace

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Blocks, Timings
from kernelopt.engine.gates import performance
from kernelopt.engine.search import confirm
from kernelopt.engine.worker.measure import timing


def blocks(speedup, noise=0.005, seed=0, **fields):
    chance = random.Random(seed)
    arms = [tuple(ms * chance.gauss(1, noise) for _ in range(30)) for ms in (1, 1, 1 / speedup)]
    return Blocks("case", *arms, **fields)


def measure(timings, restart=lambda: None):
    worker = SimpleNamespace(ask=lambda request: timings.pop(0))
    clock = Clock(60, lambda text: None)
    return confirm.judge_speed(lambda: confirm.time_model(worker), restart, clock, 1.03)


@pytest.mark.parametrize(
    "timings, status, rule",
    [
        (Timings((blocks(1.1),)), "passed", None),
        (Timings((blocks(1.1, gpu_baseline=(9,) * 21, gpu_candidate=(8,) * 21),)), "passed", None),
        (
            Timings((blocks(1.1, gpu_baseline=(9,) * 21, gpu_candidate=(9,) * 21),)),
            "failed",
            "speedup",
        ),
        (Timings((blocks(1.02),)), "failed", "speedup"),
        (Timings((blocks(0.9),)), "failed", "regression"),
        (Timings((blocks(1.5), blocks(1.0))), "passed", None),
        (Timings((blocks(1.5), blocks(0.97))), "failed", "regression"),
        (Timings((blocks(1.5, noise=0.2),)), "inconclusive", "noise"),
        (Timings((blocks(3.0, noise=0.1),)), "passed", None),
        (Timings((blocks(0.2, noise=0.1),)), "failed", "regression"),
        (Timings((blocks(1.5),), busy_share=0.9), "inconclusive", "shared"),
        (Timings((blocks(10, roofline_ms=0.5),)), "failed", "limit"),
    ],
)
def test_verdicts(timings, status, rule):
    verdict = performance.judge(timings, min_speedup=1.03)
    assert (verdict.status, verdict.rule) == (status, rule)


@pytest.mark.parametrize(
    "runs, rule, left",
    [
        ([(1.0, 0.9), (1.5, 0.0), (1.0, 0.0)], None, 1),
        ([(1.0, 0.0), (1.5, 0.0)], "speedup", 1),
        ([(1.5, 0.9)] * 5, "shared", 2),
    ],
)
def test_a_timing_is_repeated_for_other_work_on_the_gpu_but_not_for_its_result(runs, rule, left):
    timings = [Timings((blocks(speedup),), busy_share) for speedup, busy_share in runs]
    verdict, _ = measure(timings)
    assert (verdict.rule, len(timings)) == (rule, left)


@pytest.mark.parametrize(
    "host, speedups, rule, reported, restarts",
    [
        ({"baseline_host_ms": 0.2, "candidate_host_ms": 0.2}, (1.12, 0.99), None, 1.12, 0),
        ({"baseline_host_ms": 0.9}, (1.12, 1.0), "speedup", 1.0, 1),
        ({"candidate_host_ms": 0.48}, (1.12, 1.06), None, 1.06, 1),
        ({"baseline_host_ms": 0.9}, (1.06, 1.12), None, 1.06, 1),
        ({"baseline_host_ms": 0.9}, (1.0, 1.12), "speedup", 1.0, 0),
    ],
)
def test_a_launch_bound_gain_must_pass_twice_and_the_lower_is_reported(
    host, speedups, rule, reported, restarts
):
    timings, restarted = [Timings((blocks(s, **host),)) for s in speedups], []
    verdict, [case] = measure(timings, lambda: restarted.append(True))
    assert (verdict.rule, len(restarted)) == (rule, restarts)
    assert case.speedup == pytest.approx(reported, rel=0.005)


@pytest.mark.parametrize("period_ms, busy_ms", [(50, 15), (100, 40), (500, 250)])
def test_a_repeat_cannot_fall_between_a_neighbours_bursts(monkeypatch, period_ms, busy_ms):
    now = SimpleNamespace(ms=0.0)

    def wall_ms(call):
        waited = 2.0 if now.ms % period_ms < busy_ms else 0.05
        now.ms += waited
        return waited

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.ms / 1e3))
    monkeypatch.setattr(timing, "device", SimpleNamespace(wall_ms=wall_ms, current=lambda: "cpu"))
    for now.ms in range(0, period_ms, period_ms // 10):
        assert timing.busy_share(attempt=1) > performance.MAX_BUSY_SHARE


def test_a_win_is_refused_if_it_raises_peak_memory_too_far():
    cases = [performance.summarize(blocks(2, baseline_peak_bytes=100, candidate_peak_bytes=400))]
    assert performance.check_memory(cases, peak_bytes=1000, growth=0.3) is None
    refusal = performance.check_memory(cases, peak_bytes=1000, growth=0.25)
    assert refusal.rule == "scratch" and "30%" in refusal.reason


def test_the_lower_bound_holds_99_times_in_100():
    lows = [performance.summarize(blocks(1.1, 0.03, seed)).speedup_low for seed in range(2000)]
    assert sum(low > 1.1 for low in lows) <= 20


def test_noise_alone_never_passes_even_with_no_minimum():
    trials = (Timings((blocks(1.0, 0.02, seed),)) for seed in range(1000))
    assert not any(performance.judge(timings, min_speedup=1.0).passed for timings in trials)


@pytest.mark.parametrize(
    "call_ms, noise, least, most",
    [(10, 0.002, 40, 40), (10, 0.04, 80, 200), (10, 0.2, 300, 300), (50, 0.2, 70, 90)],
)
def test_scattered_baselines_get_more_blocks_within_a_time(call_ms, noise, least, most):
    chance = random.Random(0)
    arms = [tuple(call_ms * chance.gauss(1, noise) for _ in range(999)) for _ in range(3)]
    assert least <= performance.choose_block_count(Blocks("case", *arms)) <= most

from dataclasses import replace

import pytest

from kernelopt.engine import report
from kernelopt.engine.core.types import (
    CaseTiming,
    Profile,
    Rejection,
    Result,
    TargetResult,
    Verdict,
)
from kernelopt.engine.report.advice import warn_of_idle_gpu

KEPT = TargetResult("net.py", "net.py", "model", "kept", "nothing to gain")
BUSY = {"baseline_busy_ms": 3.8, "optimized_busy_ms": 3.45}


def timed(baseline_ms, optimized_ms, outcome="kept", **costs):
    speedup = baseline_ms / optimized_ms
    case = CaseTiming("x", baseline_ms, optimized_ms, speedup, speedup, speedup, 0.01, **costs)
    return replace(KEPT, outcome=outcome, cases=(case,))


def both_forms(target):
    return report.render(Result((target,))), report.render_terminal(Result((target,)))


@pytest.mark.parametrize(
    "target, says",
    [
        (
            replace(KEPT, profile=Profile(34.0, 1.02, 9.0, busy_ms=33.8, eager_ms=14.6)),
            "Eager PyTorch is 2.33x faster than torch.compile here: 14.6 ms against 34.0 ms.",
        ),
        (timed(10, 9, "improved", eager_ms=8), "It beats the replacements too"),
        (timed(10, 7, "improved", eager_ms=8), "The replacements close that gap"),
        (timed(10, 7, eager_ms=8), "Consider not compiling"),
        (
            replace(KEPT, profile=Profile(4.0, 1.02, 9.0, busy_ms=1.5)),
            "the GPU is busy for 1.50 ms of the call's 4.00 ms. Try `mode: reduce-overhead`",
        ),
        (
            timed(4.0, 2.5, "improved", baseline_busy_ms=1.0, optimized_busy_ms=1.4),
            "keep the GPU busy for 1.40 ms in place of 1.00 ms. Search again if you turn on CUDA",
        ),
        (
            timed(4.0, 4.04, **BUSY),
            "kernels are 1.10x faster, but launch overhead hides that. Try `mode: reduce-over",
        ),
        (
            timed(4.0, 4.04, **BUSY, baseline_host_ms=3.1, optimized_host_ms=3.9),
            "hides that. The CPU launches them in 3.90 ms, and the old ones in 3.10 ms. Try",
        ),
    ],
)
def test_both_reports_give_the_advice(target, says):
    assert all(says in text for text in both_forms(target))


def test_a_gain_that_only_some_calls_show_comes_with_advice():
    steady = timed(5.4, 4.8, "improved", baseline_busy_ms=4.7, optimized_busy_ms=4.0)
    fickle = replace(steady, cases=(replace(steady.cases[0], speedup_low=1.01),))
    assert not any("launch-bound" in text for text in both_forms(steady))
    assert all("launch-bound" in text for text in both_forms(fickle))


@pytest.mark.parametrize(
    "target",
    [
        KEPT,
        replace(KEPT, profile=Profile(10.0, 1.02, 9.0, busy_ms=9.5, eager_ms=9.8)),
        timed(10, 9, "improved", eager_ms=20, baseline_busy_ms=9.5, optimized_busy_ms=8.5),
    ],
)
def test_there_is_none_when_the_gpu_is_busy_and_compiling_pays(target):
    assert not any("Eager PyTorch" in text or "launch-bound" in text for text in both_forms(target))


@pytest.mark.parametrize(
    "call_ms, busy_ms, is_warned", [(3.1, 0.8, True), (3.1, 2.9, False), (None, None, False)]
)
def test_a_profile_is_enough_to_warn_of_an_idle_gpu(call_ms, busy_ms, is_warned):
    assert ("reduce-overhead" in warn_of_idle_gpu(call_ms, busy_ms)) == is_warned


def test_the_report_has_each_arms_memory_and_what_was_dropped():
    peaks = {"baseline_peak_bytes": 3 << 30, "optimized_peak_bytes": 5 << 20}
    dropped = Rejection("softmax_3", Verdict("model", "failed", "rms: too far", "rms"))
    markdown, terminal = both_forms(replace(timed(10, 9, eager_ms=20, **peaks), dropped=(dropped,)))
    assert "| x | 3.00 GiB | 5.0 MiB | not measured | 20.0 ms |" in markdown
    assert "| softmax_3 | model | rms: too far |" in markdown
    assert "dropped softmax_3: rms: too far" in terminal


def test_an_eager_script_gets_three_times_and_its_line_and_no_credit_for_compiling():
    eager = replace(timed(10, 8, eager_ms=30), stop_cause="not-compiled", compile_hint="add LINE")
    for text in both_forms(eager):
        for fact in ("30.0 ms", "10.0 ms", "8.00 ms", "3.00x", "1.25x", "add LINE"):
            assert fact in text
        assert "3.75x" not in text

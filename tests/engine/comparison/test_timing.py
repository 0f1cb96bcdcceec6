"""The verdict, from workers whose times are drawn."""

import random
from collections import Counter

import pytest

from kernelopt.engine.comparison import timing
from kernelopt.engine.comparison.timing import Evidence
from kernelopt.engine.core.comparison_protocol import ProbeGpu

GPU_BOUND, LAUNCH_BOUND = Evidence(False), Evidence(True)


class DrawnWorker:
    """Each of its processes has the next of these times for a call."""

    def __init__(self, *times_ms, jitter=0.005, busy=0.0):
        self.times_ms, self.jitter, self.busy = [*times_ms], jitter, busy
        self.turns = 0

    def ask(self, request):
        if isinstance(request, ProbeGpu):
            return self.busy
        self.turns += 1
        return self.times_ms[0] * random.lognormvariate(0, self.jitter)


@pytest.fixture(autouse=True)
def seeded():
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)


def decide(base, head, evidence):
    def restart():
        del base.times_ms[0], head.times_ms[0]

    return timing.decide(lambda: timing.time_in_turns(base, head, evidence), restart, evidence)


@pytest.mark.parametrize(
    ("head_ms", "evidence", "verdict"),
    [
        ((12.0,), GPU_BOUND, "slower"),
        ((8.0,), GPU_BOUND, "faster"),
        ((10.05,), GPU_BOUND, "unchanged"),
        ((10.3,), Evidence(False, added_ms=0.3), "slower"),
        ((10.3, 10.4), GPU_BOUND, "slower"),
        ((10.3, 10.0), GPU_BOUND, "undecided"),
        ((10.4,), Evidence(False, added_ms=0.01), "undecided"),
        ((10.7, 9.3), Evidence(False, added_ms=-0.3), "undecided"),
        ((10.4,), LAUNCH_BOUND, "undecided"),
        ((12.0, 10.0), LAUNCH_BOUND, "undecided"),
        ((12.0, 13.0), LAUNCH_BOUND, "slower"),
        ((10.3,), Evidence(True, added_ms=0.3), "slower"),
        ((20.0,), LAUNCH_BOUND, "slower"),
    ],
)
def test_a_difference_that_bias_could_make_must_show_in_two_pairs(head_ms, evidence, verdict):
    head = DrawnWorker(*head_ms)

    found = decide(DrawnWorker(10.0, 10.0), head, evidence)

    assert (found.verdict, len(head.times_ms)) == (verdict, 1)
    if verdict != "undecided":
        assert found.ratio_low < found.ratio < found.ratio_high
        assert found.ratio == pytest.approx(head_ms[0] / 10, rel=0.005)


@pytest.mark.parametrize(("head_ms", "verdicts"), [(10.3, range(18, 21)), (10.0, range(1))])
def test_three_percent_is_told_from_equal_work_under_a_gpus_noise(head_ms, verdicts):
    def compare():
        base, head = (DrawnWorker(ms, ms, jitter=0.04) for ms in (10.0, head_ms))
        return decide(base, head, Evidence(False, added_ms=0.3))

    assert sum(compare().verdict in ("slower", "faster") for _ in range(20)) in verdicts


def test_noise_and_other_work_leave_it_undecided():
    noisy = decide(DrawnWorker(10.0, jitter=0.5), DrawnWorker(10.5, jitter=0.5), GPU_BOUND)
    shared = decide(DrawnWorker(10.0), DrawnWorker(20.0, busy=0.5), GPU_BOUND)

    assert (noisy.verdict, noisy.doubt) == ("undecided", "noise")
    assert (shared.verdict, shared.doubt, shared.ratio) == ("undecided", "shared", None)


@pytest.mark.parametrize(("added_ms", "verdict"), [(2.0, "slower"), (0.1, "undecided")])
def test_under_heavy_noise_a_change_counts_only_if_its_kernels_account_for_it(added_ms, verdict):
    base, head = (DrawnWorker(ms, ms, jitter=0.3) for ms in (10.0, 12.0))

    assert decide(base, head, Evidence(True, added_ms)).verdict == verdict


def test_a_change_that_the_profiles_put_far_beyond_the_noise_takes_fewer_turns():
    large, small = (DrawnWorker(15.0, jitter=0.04) for _ in range(2))

    for head, added_ms in ((large, 5.0), (small, 0.0)):
        assert decide(DrawnWorker(10.0), head, Evidence(False, added_ms)).verdict == "slower"

    assert large.turns < small.turns


@pytest.mark.parametrize(("evidence", "bias"), [(GPU_BOUND, 0.005), (LAUNCH_BOUND, 0.02)])
def test_equal_work_in_biased_processes_is_hardly_ever_called_different(evidence, bias):
    def worker():
        return DrawnWorker(*(10 * random.lognormvariate(0, bias) for _ in range(2)), jitter=0.01)

    verdicts = Counter(decide(worker(), worker(), evidence).verdict for _ in range(100))

    assert verdicts["slower"] + verdicts["faster"] <= 1

"""Rounding may decide a mask at a near tie, but neither further from it nor at an exact one."""

import pytest
import torch

from kernelopt.engine.search import evaluator
from kernelopt.engine.worker.measure import near_ties
from tests.support.engine import captured_source, edited

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("near ties")]

# The limits step across each row's scaled mean, by fp32's rounding error.
MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, x, gain, limits):
        return x.mean(-1, keepdim=True) * gain <= limits

def build():
    x, gain = torch.rand(2, 256) + 1, torch.rand(2, 1) + 1
    steps = 1 + torch.arange(-1024, 1024).double() * 2**-24
    return Net(), (x, gain, (x.double().mean(-1, keepdim=True) * gain * steps).float())
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


# The gain and the limit may each move by 2^-19, and the mean's terms nearly cancel their moves.
@pytest.mark.parametrize(
    ("comparison", "rule"),
    [(f" * {1 + 2**-21} <= ", None), (f" * {1 + 2.5 * 2**-19} <= ", "exact"), (" < ", "exact")],
    ids=["within rounding", "just past it", "at an exact tie"],
)
def test_a_mask_may_differ_only_at_a_near_tie(net, monkeypatch, comparison, rule):
    monkeypatch.setattr(evaluator, "fresh_seed", lambda: 0)
    region = max(net.capture.regions, key=lambda region: len(region.kernels))
    verdict = net.try_plan(region, edited(region.baseline, " <= ", comparison))
    assert (None if verdict.passed else verdict.rule) == rule, verdict.reason


class Threshold:
    """This is a mask of fp32 scores, in a region that passes something else on in bf16."""

    reduction_length, passed_types = 1, ("bfloat16",)
    scores = torch.linspace(0, 1, 20_000).double()

    def shifted_reference(self, share, seed):
        shifted = self.scores.clone()
        near_ties.shift(shifted, share, torch.Generator().manual_seed(seed))
        return {"mask": shifted > 0.7}


@pytest.mark.parametrize("baseline_rounds", [True, False])
def test_16_bit_rounding_excuses_only_as_many_choices_as_it_changes_in_the_baseline(
    baseline_rounds,
):
    scores = Threshold.scores
    baseline = (scores.bfloat16().double() if baseline_rounds else scores) > 0.7
    settled = near_ties.settle(Threshold(), "mask", baseline, scores > 0.699, scores > 0.7)
    assert (settled is not None) == baseline_rounds


def test_a_shift_leaves_masked_scores_masked():
    scores = torch.full((64,), -torch.inf, dtype=torch.float64)
    near_ties.shift(scores, 2.0**-19, torch.Generator().manual_seed(0))
    assert scores.isneginf().all()

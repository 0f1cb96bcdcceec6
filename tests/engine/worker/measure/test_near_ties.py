"""Rounding may decide a mask, or the sign of an infinity, at a near tie and no further from it."""

import pytest
import torch

from kernelopt.engine.search import evaluator
from kernelopt.engine.worker.measure import examine, near_ties
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input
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


# The centers step across each row's mean, under an infinite gain.
INFINITE_GAIN = """
import torch

class Net(torch.nn.Module):
    def forward(self, x, centers, gain):
        return (x.mean(-1, keepdim=True) - centers) * gain

def build():
    x, steps = torch.rand(2, 256) + 1, 1 + torch.arange(-1024, 1024).double() * 2**-24
    centers = (x.double().mean(-1, keepdim=True) * steps).float()
    return Net(), (x, centers, torch.tensor([[1.0], [torch.inf]]))
"""


@pytest.mark.parametrize(
    ("error", "rule"),
    [(2**-21, None), (1.25 * 2**-19, "non-finite")],
    ids=["within rounding", "just past it"],
)
def test_an_infinity_may_change_its_sign_only_at_a_near_tie(tmp_path, monkeypatch, error, rule):
    monkeypatch.setattr(evaluator, "fresh_seed", lambda: 0)
    with captured_source(tmp_path, INFINITE_GAIN) as net:
        region = max(net.capture.regions, key=lambda region: len(region.kernels))
        shifted = f"tmp2 * tl.where(tmp5 > 1e30, {1 + error}, 1.0) - tmp3"
        verdict = net.try_plan(region, edited(region.baseline, "tmp2 - tmp3", shifted))
    assert (None if verdict.passed else verdict.rule) == rule, verdict.reason


class Elementwise:
    """This is a function of fp32 inputs, which the candidate computes in another way."""

    reduction_length, passed_types = 1, ()

    def __init__(self, baseline, candidate, *tensors):
        self.arms = {"baseline": baseline, "candidate": candidate}
        self.inputs = [Input(f"input {at}", tensor) for at, tensor in enumerate(tensors)]

    def draw(self, distribution, seed):
        draw.draw(self.inputs, distribution, seed)

    def run(self, arm):
        return {"output": self.arms[arm](*(it.shaped() for it in self.inputs))}

    def reference(self, mutated):
        return self.shifted_reference(0.0, 0)

    def shifted_reference(self, share, seed):
        tensors = [it.shaped().double() for it in self.inputs]
        for at, tensor in enumerate(tensors):
            near_ties.shift(tensor, share, torch.Generator().manual_seed(2 * seed + at))
        return {"output": self.arms["baseline"](*tensors)}

    def count_mismatches(self):
        [case] = examine.examine(self, [draw.RECORDED], seed=0)
        return case.comparisons[0].mismatches


def test_a_norm_may_sum_in_another_order_where_an_element_is_its_rows_mean():
    x = torch.randint(-3, 4, (1024, 96), generator=torch.Generator().manual_seed(0)).float()
    gain = torch.ones(96).index_fill_(0, torch.arange(48), -torch.inf)

    def baseline(x, gain):
        return (x - x.sum(1, keepdim=True) / 96) * gain

    def candidate(x, gain):
        return (x - (x / 96).sum(1, keepdim=True)) * gain

    assert (baseline(x, gain).isnan() & candidate(x, gain).isinf()).any()
    assert Elementwise(baseline, candidate, x, gain).count_mismatches() == 0


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        (lambda x, y: 1 / (x - y), lambda x, y: -1 / (y - x)),
        (lambda x, y: (x - y).log(), lambda x, y: (x - y).log() * (x - y) / (x - y)),
        (lambda x, y: x.where(x >= y, -torch.inf), lambda x, y: x.where(x > y, -torch.inf)),
        (lambda x, y: (x - y) * torch.inf, lambda x, y: torch.zeros_like(x)),
    ],
    ids=["a pole's sign", "NaN for the log of zero", "a strict threshold", "a swallowed NaN"],
)
def test_an_exact_tie_excuses_nothing_that_is_finite_beside_it(baseline, candidate):
    x = torch.rand(1024) + 1
    y = x.index_fill(0, torch.tensor(0), torch.inf)
    assert Elementwise(baseline, candidate, x, y).count_mismatches() >= len(x) - 1


def test_an_infinity_that_the_program_chooses_has_one_right_sign():
    def choose(comparison):
        return lambda x, y: torch.where(comparison(x, y), torch.inf, -torch.inf).to(x.dtype)

    x = torch.rand(1024) + 1
    assert Elementwise(choose(torch.ge), choose(torch.gt), x, x.clone()).count_mismatches() == 1024

"""Gate 3 on experts and tokens whose scores nearly tie, so that rounding decides between them."""

from pathlib import Path

import pytest
import torch

from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import model
from kernelopt.engine.worker.measure import examine
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.pair import PatchedPair
from kernelopt.engine.worker.model.routing import Routing
from kernelopt.engine.worker.model.workload import Workload

pytestmark = pytest.mark.usefixtures("no_gpu")


class Experts(torch.nn.Module):
    """In the first row, float64 and the baseline see the first expert's score one step ahead."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.Parameter(torch.randn(4, 256))

    def forward(self, x, spoil=0.0, gain=1.0):
        scores = x[:, :4].sigmoid() / 2
        scores[0, :2] = scores.new_tensor([1 + 2.0**-23, 1 + spoil])
        weights, chosen = (scores + 0 * self.experts[:, 0]).topk(1)
        return gain * weights * self.experts[chosen[:, 0]] * x


class Sampler(torch.nn.Module):
    """This draws a token for each row, from the likeliest 50."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(256, 500, dtype=torch.bfloat16)

    def forward(self, x, rounds_twice=False, shift=0):
        x = x.to(self.head.weight.dtype)
        logits = x @ self.head.weight.T + self.head.bias if rounds_twice else self.head(x)
        cut = logits.sort(-1).values[:, -50, None]
        odds = logits.where(logits >= cut, -torch.inf).softmax(-1)
        tokens = (odds / torch.empty_like(odds).exponential_()).argmax(-1)
        return torch.cat([tokens[:64] + shift, tokens[64:]]), odds


def judge(*, model_type=Experts, rows=8, train=False, **changes):
    torch.manual_seed(0)
    net, case = model_type(), Case((torch.randn(rows, 256),), {})
    pair = PatchedPair(Workload(Path(), Target("net", "net.py", train=train), None, net, [case]))
    pair.arms = {"baseline": net, "candidate": lambda x: net(x, **changes)}
    evidence = examine.examine(pair, draw.ORDINARY, 0)
    return model.judge(Examination(tuple(evidence))), pair


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "rule"), [(0, None), (1, "exact")])
def test_sampled_tokens_may_differ_by_rounding_alone(shift, rule):
    verdict, _ = judge(model_type=Sampler, rows=512, rounds_twice=True, shift=shift)
    assert verdict.rule == rule, verdict


@pytest.mark.parametrize("train", [False, True])
def test_a_choice_that_rounding_flips_is_no_fault(train):
    verdict, _ = judge(train=train, spoil=2.0**-22)
    assert verdict.passed, verdict


def test_wrong_scores_are_refused_although_the_pinned_output_is_right():
    verdict, _ = judge(spoil=0.01)
    assert not verdict.passed and "top-k scores[0]" in verdict.reason


def test_wrong_arithmetic_after_the_choice_is_refused():
    verdict, _ = judge(spoil=2.0**-22, gain=1.001)
    assert not verdict.passed and verdict.rule == "rms"


def test_a_reference_in_parts_of_the_batch_has_the_scores_too(monkeypatch):
    def run_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    _, pair = judge()
    expected = pair.run("baseline")["top-k scores[0]"]
    monkeypatch.setattr(pair, "_run_on_copies", run_out_of_memory)
    # Each part has a first row, whose scores are planted.
    torch.testing.assert_close(pair.reference([])["top-k scores[0]"][1::2].float(), expected[1::2])


def test_scores_beyond_the_range_of_an_fp16_model_still_differ():
    routing, seen = Routing(torch.float16), []
    for scores in (torch.tensor([1e6, 2e6]), torch.tensor([2e6, 1e6])):
        with routing.pin() as outputs:
            scores.topk(1)
        seen.append(outputs["top-k scores[0]"])
    assert not torch.equal(*seen)

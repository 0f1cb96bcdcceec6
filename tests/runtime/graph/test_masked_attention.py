"""The kernels for masked and windowed attention are right under any mask, and spare near misses."""

import pytest

from kernelopt.engine.backends.graph.site import MatchSite
from kernelopt.engine.search import evaluator
from tests.runtime.graph.subprocesses import DEVICES, read_results
from tests.support.engine import captured_source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("masked attention")]

MASKED = (
    *("padded", "one element", "sliding", "per head", "copied heads", "more keys", "dynamic"),
    *("a bias alone", "large windows"),
)
IN_BF16 = (
    *("empty rows", "a bias and padding", "filled with -3e+38", "filled with -inf"),
    "other order",
)
WINDOWED = ("unshifted", "shifted", "by the call", "in fp32")
NEAR_MISSES = (
    *("one query", "fp32", "narrow values", "one batch of keys", "a negative scale", "dropout"),
    *("a mask for each image", "trained", "training", "an fp32 mask"),
)

MODEL = """import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

class Net(torch.nn.Module):
    def forward(self, q, k, v, keep, bias, x, near, shift):
        biased = sdpa(q, k, v, torch.where(keep, bias, torch.finfo(q.dtype).min))
        scores = ((x[0] * 0.25) @ x[1].mT + near).view(-1, 2, 1, 25, 25) + shift[None, :, None]
        return biased, scores.view(-1, 1, 25, 25).softmax(-1) @ x[2]

def build():
    def draw(*shape):
        return torch.randn(shape).bfloat16()

    keep = (torch.arange(140) < torch.tensor([140, 60]).view(2, 1, 1, 1)).repeat(1, 1, 40, 1)
    # The CPU's fused kernel turns most infinite scores into a row of zeros, where NaN is right.
    # It takes no strided query, so with one the baseline is torch's plain formula.
    query = draw(2, 1, 16, 40).mT
    masked = query, draw(2, 1, 140, 16), draw(2, 1, 140, 16), keep, draw(1, 1, 40, 140)
    shift = torch.where(draw(2, 25, 25) > 0, 0.0, -100.0).bfloat16()
    return Net(), (*masked, draw(3, 4, 1, 25, 16), draw(1, 1, 25, 25), shift)
"""


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.masked", request.param)


@pytest.mark.parametrize("case", [*MASKED, *IN_BF16, *WINDOWED])
def test_it_computes_the_same(results, case):
    rules, error = results[case]
    assert {*rules} == {"windowed" if case in WINDOWED else "masked"}
    assert error < (1e-2 if case in IN_BF16 else 2e-3)


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_is_left_alone(results, case):
    assert results[case][0] == []


def test_only_a_visible_nan_shows(results):
    assert results["spoiled rows"] == [*range(190, 200)]


def test_a_row_that_a_sum_hides_in_fp16_gives_what_the_baseline_gives(results):
    matches, error = results["rounded rows"]
    assert matches == 2
    assert error < 2e-2


def test_layers_share_one_scan_of_their_mask(results):
    assert results["scans"] == 1


def test_both_kernels_pass_gates_1_and_2(tmp_path, monkeypatch):
    """This seed draws a rare row whose infinite scores are all masked. Its NaNs count."""
    monkeypatch.setattr(evaluator, "fresh_seed", lambda: 119)
    rules = ("masked-attention", "windowed-attention")
    with captured_source(tmp_path, MODEL) as net:
        matches = [it for it in net.capture.matches if it.rule in rules]
        winners = [net.evaluator.prove(MatchSite(it, net.capture), it.forms[0]) for it in matches]
        verdicts = [trial.verdict for trial in net.evaluator.trials.values()]
    assert len(winners) == 2 and all(winners), verdicts

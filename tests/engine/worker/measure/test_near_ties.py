"""Rounding may decide a mask at a near tie, but neither further from it nor at an exact one."""

import pytest

from kernelopt.engine.search import evaluator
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

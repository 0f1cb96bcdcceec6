"""An element may err as far as rounding moves it, up to the baseline's largest error anywhere."""

import pytest
import torch

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.gates import numeric
from kernelopt.engine.search import evaluator
from kernelopt.engine.worker.measure import examine, near_ties
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input
from tests.support.engine import captured_source

MEAN = 1024
MOVEMENT = MEAN * 2.0**-19  # the most that a shift gives


class Centered:
    """This subtracts a large mean from its first column. The baseline is lucky in row 0."""

    reduction_length = 1

    def __init__(self, baseline_error, error, column, dtype=torch.float32, passed_types=()):
        self.means, self.passed_types, self.dtype = torch.zeros(128), passed_types, dtype
        self.means[0] = MEAN
        values = torch.rand(256, 128, generator=torch.Generator().manual_seed(0)) + 1
        values[0] /= 64
        self.inputs = [Input("x", values + self.means)]
        self.errors = {arm: torch.zeros(256, 128) for arm in ("baseline", "candidate")}
        self.errors["baseline"][1:33, 0] = baseline_error * torch.tensor([1, -1] * 16)
        self.errors["candidate"][0, column] = error

    def draw(self, distribution, seed):
        draw.draw(self.inputs, distribution, seed)

    def run(self, arm):
        return {"output": (self.reference(())["output"] + self.errors[arm]).to(self.dtype)}

    def reference(self, mutated):
        return self.shifted_reference(0.0, 0)

    def shifted_reference(self, share, seed):
        values = self.inputs[0].shaped().double()
        near_ties.shift(values, share, torch.Generator().manual_seed(seed))
        return {"output": values - self.means}

    def judge(self):
        cases = examine.examine(self, [draw.RECORDED], seed=0)
        return numeric.judge("correctness", Examination(tuple(cases)), 1).rule


@pytest.mark.parametrize(
    ("baseline_error", "error", "column", "rule"),
    [
        pytest.param(4 * MOVEMENT, 3 * MOVEMENT, 0, None, id="within its movement"),
        pytest.param(4 * MOVEMENT, 4.01 * MOVEMENT, 0, "element", id="just past it"),
        pytest.param(2**-12, 3.99 * 2**-12, 0, None, id="within the baseline's largest error"),
        pytest.param(2**-12, 4.01 * 2**-12, 0, "element", id="just past that"),
        pytest.param(2**-12, 2**-16, 1, "element", id="beside the sensitive element"),
    ],
)
def test_a_sensitive_element_is_not_held_to_the_baselines_luck(baseline_error, error, column, rule):
    assert Centered(baseline_error, error, column).judge() == rule


def test_a_16_bit_output_gets_no_such_allowance():
    assert Centered(4 * MOVEMENT, 3 * MOVEMENT, 0, torch.float16).judge() == "element"


@pytest.mark.parametrize(("baseline_error", "rule"), [(2**-3, None), (2**-12, "element")])
def test_tf32_widens_the_shift_only_if_the_baseline_is_that_coarse(baseline_error, rule):
    subject = Centered(baseline_error, baseline_error, 1, passed_types=("float16",))
    subject.means[1] = 64 if rule is None else 1
    subject.inputs[0].shaped(subject.inputs[0].recorded)[:, 1] += subject.means[1]
    assert subject.judge() == rule


# On large inputs, the clamp leaves the rounding of one element in every few rows.
MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, left, right):
        return (left @ right).clamp(-50, 50)

def build():
    return Net(), (torch.randn(256, 64), torch.randn(64, 256))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_a_matmul_may_round_otherwise_under_a_clamp(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "fresh_seed", lambda: 0)
    with captured_source(tmp_path, MODEL) as net:
        net.capture = net.capture.with_library_regions()
        region = max(net.capture.regions, key=lambda region: len(region.kernels))
        choice = next(it for it in find_choices(region) if it.rule == "fp16x3")
        verdict = net.try_plan(region, choice.plan)
    assert verdict.passed, verdict.reason

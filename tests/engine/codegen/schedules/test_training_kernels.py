"""The rewrites that real models call for, on Inductor's kernels for such layers."""

import re

import pytest

from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.codegen.ir import tiling
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.protocol import ExamineRegion, Screen
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import correctness, static
from tests.engine.codegen.support import has_recipe
from tests.support.engine import captured

pytestmark = pytest.mark.xdist_group("rewrites")

MODEL = """
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import decompositions

# Torch 2.11 gathers this gradient, and 2.13 scatters it unless it is told not to.
decompositions.pop(torch.ops.aten.max_pool2d_with_indices_backward.default, None)

class Net(torch.nn.Module):
    def forward(self, logits, labels, image, rows):
        loss = F.cross_entropy(logits[:, :1029].float(), labels, reduction="none")
        return loss, F.max_pool2d(image, 3, 2, 1), torch.var_mean(rows, 1)

def build():
    logits = torch.randn(4, 1040).bfloat16().requires_grad_()
    image = torch.randn(2, 6, 10, 12).contiguous(memory_format=torch.channels_last)
    labels, rows = torch.tensor([1028, -100, 0, 517]), torch.randn(2, 2500)
    return Net(), (logits, labels, image.requires_grad_(), rows)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    (root / "net.py").write_text(MODEL)
    with captured(root, Target("net", "net.py", factory="build", train=True)) as net:
        yield net


@pytest.fixture(autouse=True)
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(tiling, "MIN_RAGGED_ROW", 256)


def screened(net, operation, rule, **parameters):
    """Return the rule's plan for the most launches that have the operation."""
    regions = [r for r in net.capture.regions if all(operation in name for name in r.kernels)]
    region, plan = next(
        (region, resize_for_interpreter(schedule.plans[0]))
        for region in sorted(regions, key=lambda region: -len(region.kernels))
        for schedule in find_schedules(region)
        if has_recipe(schedule, rule, **parameters)
    )
    static.check_plan(region, plan)
    refusal = correctness.screen(net.pool.runner.ask(Screen(region.id, plan)))
    assert refusal is None, f"{refusal.reason}\n{plan.source}"
    return region, plan


def assert_passes_gate_2(net, region, plan):
    examination = net.pool.runner.ask(ExamineRegion(region.id, plan, 0))
    verdict = correctness.judge(examination, generated=True)
    assert verdict.passed, f"{verdict.reason}\n{plan.source}"


def test_a_ragged_row_is_read_without_a_mask_up_to_its_last_block(net):
    _, plan = screened(net, "log_softmax", "row-reduction", persistent=False)
    assert re.search(r"range\(0, R_SIZE // RBLOCK \* RBLOCK.*\n.*\n.*True", plan.source)
    assert plan.steps[0].constants["R_SIZE"] == 1029


def test_the_gradient_of_cross_entropy_needs_no_sum_and_no_odd_mask(net):
    region, plan = screened(net, "softmax_backward", "peeled-tail")
    assert "tl.sum" in region.baseline.source and "tl.sum" not in plan.source
    bulk, _ = plan.source.split("@triton.jit")[1:]
    assert "x < 1029" not in bulk and 1029 not in plan.steps[0].constants.values()
    assert_passes_gate_2(net, region, plan)


def test_max_poolings_gradient_loads_each_window_once_and_keeps_its_assertions(net):
    region, plan = screened(net, "indices_backward", "unrolled-phases", phases=4)
    for call in ("tl.load", "tl.device_assert"):
        assert plan.source.count(call) == region.baseline.source.count(call)
    assert plan.source.count("tl.store") == 4


def test_a_stored_mean_is_nan_where_inductors_is(net):
    region, plan = screened(net, "var_mean", "row-reduction", persistent=True)
    assert "welford" in region.baseline.source
    assert_passes_gate_2(net, region, plan)

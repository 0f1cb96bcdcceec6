"""Norms over channels-last tensors become three launches, however Inductor split them."""

import pytest

from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import correctness, static
from tests.support.engine import captured

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("columns")]

MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(6)

    def forward(self, image, bias, features, residual):
        grouped = F.silu(F.group_norm(image + bias, 2))
        grouped = grouped.contiguous(memory_format=torch.channels_last)
        torch._dynamo.graph_break()
        return grouped, (self.norm(features) + residual).relu()

def build():
    shapes = (1, 8, 47, 45), (3, 6, 27, 26), (3, 6, 27, 26)
    drawn = (torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes)
    image, features, residual = drawn
    bias = torch.randn(8, 1, 1).bfloat16()
    return Net(), (image.bfloat16(), bias, (features + 30).requires_grad_(), residual)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    (root / "net.py").write_text(MODEL)
    with captured(root, Target("net", "net.py", factory="build", train=True)) as net:
        yield net


def schedule_whole(net, operation):
    """Return the region of all the operation's launches, and the rule's plan for it."""
    regions = [r for r in net.capture.regions if all(operation in name for name in r.kernels)]
    region = max(regions, key=lambda region: len(region.kernels))
    [schedule] = find_schedules(region, "column-reduction")
    assert len(region.kernels) >= len(schedule.plans[0].steps) == 3
    return region, schedule.plans[0]


def test_a_group_norm_passes_gates_1_and_2(net):
    verdict = net.try_plan(*schedule_whole(net, "group_norm"))
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize(
    "operation, outputs", [("batch_norm_legit_functional", 5), ("batch_norm_backward", 3)]
)
def test_a_batch_norm_in_training_gives_its_statistics_and_gradients_too(net, operation, outputs):
    region, plan = schedule_whole(net, operation)
    assert sum(buffer.is_output for buffer in region.buffers) >= outputs
    static.check_plan(region, plan)
    screening = net.pool.runner.ask(Screen(region.id, plan))
    assert correctness.screen(screening) is None and screening.differences["float32"] < 1e-5

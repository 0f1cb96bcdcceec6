"""The GEMM with TMA as Triton pipelines it, which the interpreter does not."""

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.types import Target
from tests.support.engine import captured

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

# Each program has several tiles, and no size is a multiple of a block.
MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(1096, 3064, bias=False), nn.Linear(1096, 3064)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)

def build():
    return Net().bfloat16(), (torch.randn(5001, 1096).bfloat16(),)
"""
TARGET = Target("net", "net.py", factory="build", compile={"mode": "reduce-overhead"})


def test_every_config_passes_gate_2_and_the_first_runs_under_cuda_graphs(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    with captured(tmp_path, TARGET) as net:
        [region] = [region for region in net.capture.library_regions if len(region.kernels) == 2]
        choices = find_choices(region, net.capture.environment.capability)
        for choice in (it for it in choices if it.rule == "tma-gemm"):
            verdict = net.try_plan(region, choice.plan)
            assert verdict.passed, (choice.method, choice.config, verdict.reason)
        net.capture = net.capture.with_library_regions()
        staged = net.stage([net.winner(region, choices[0].plan)])
        staged.load()
        verdict = staged.judge_loaded()
    assert verdict.passed, verdict.reason

"""A model that is compiled for CUDA graphs, whose wrappers Inductor writes in another way."""

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.types import Target
from tests.support.engine import captured

MODEL = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x).tanh()
        return self[1](hidden)

def build():
    return Net(nn.Linear(16, 32), nn.Linear(32, 8)), (torch.randn(8, 16),)
"""
# On a GPU, the launches are in a partition of their own.
PARTITIONED = """
from torch._inductor.scheduler import Scheduler

Scheduler.should_partition = lambda *args, **kwargs: None
"""
TARGET = Target("net", "net.py", factory="build", train=True, compile={"mode": "reduce-overhead"})


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_every_matmul_of_a_training_step_can_be_replaced(tmp_path):
    (tmp_path / "net.py").write_text(MODEL + PARTITIONED)
    with captured(tmp_path, TARGET) as net:
        alone = [region for region in net.capture.library_regions if len(region.kernels) == 1]
        net.capture = net.capture.with_library_regions()
        winners = [net.winner(region, find_choices(region)[0].plan) for region in alone]
        launches = net.pool.confirmer.ask(net.stage(winners).request)
    assert len(launches.hits) == len(alone) >= 5 and not launches.misses
    assert [region.sources for region in alone[:2]] == [("net.py:7",), ("net.py:8",)]

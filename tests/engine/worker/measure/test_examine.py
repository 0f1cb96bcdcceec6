from pathlib import Path

import pytest
import torch

from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.measure import examine
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device


class Net(torch.nn.Linear):
    backward_passes = 0  # in float64

    def forward(self, x):
        loss = super().forward(x).square().mean()
        if loss.dtype == torch.float64:
            loss.register_hook(lambda _: setattr(Net, "backward_passes", Net.backward_passes + 1))
        return loss


@pytest.mark.parametrize("has_small_gradient, passes", [(False, 1), (True, 8)])
def test_pooled_seeds_run_float64_backward_only_for_a_pooled_gradient(
    has_small_gradient, passes, monkeypatch
):
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    monkeypatch.setattr(Net, "backward_passes", 0)
    net, case = Net(40, 40, bias=has_small_gradient), Case((torch.randn(4, 40),), {})
    pair = ModelPair(Workload(Path(), Target("net", "net.py", train=True), torch, net, [case]))
    pair.arms = {"baseline": net, "candidate": lambda x: net(x) * 1.001}
    [evidence] = examine.examine(pair, [draw.SIGNED], seed=0)
    [loss] = (each for each in evidence.comparisons if each.output == "output.forward")
    assert (loss.count, Net.backward_passes) == (examine.MAX_POOLED_SEEDS, passes)
    assert all(each.errors for each in evidence.comparisons)

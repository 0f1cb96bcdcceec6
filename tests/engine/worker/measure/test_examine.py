from pathlib import Path

import pytest
import torch

from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import model
from kernelopt.engine.worker.errors import OutOfDomain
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


class Sum(torch.nn.Module):
    def forward(self, x):
        return x.sum()


def examine_recorded_sum(candidate, baseline=lambda x: x.bfloat16().float().sum()):
    """The recorded values are exact in bf16 but for one, so the baseline is lucky on them."""
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    x[0] += 1e-4
    pair = ModelPair(Workload(Path(), Target("net", "net.py"), torch, Sum(), [Case((x,), {})]))
    pair.arms = {"baseline": baseline, "candidate": candidate}
    return Examination(tuple(examine.examine(pair, [draw.RECORDED], seed=0)))


# Rounding each term to bf16 moves the sum by about 0.1, and the bound is three times that.
@pytest.mark.parametrize("offset, rule", [(0.02, ""), (0.5, "rms")])
def test_a_loss_is_not_held_to_the_baselines_luck_on_recorded_inputs(offset, rule, monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    verdict = model.judge(examine_recorded_sum(lambda x: x.bfloat16().float().sum() + offset))
    assert (verdict.passed, verdict.rule or "") == (not rule, rule)


def test_recorded_inputs_count_even_if_the_baseline_refuses_nudged_ones(monkeypatch):
    def baseline(x):
        if (x != x.bfloat16()).sum() > 1:
            raise OutOfDomain
        return x.sum()

    monkeypatch.setattr(device, "has_gpu", lambda: False)
    assert model.judge(examine_recorded_sum(lambda x: x.sum() + 1, baseline)).rule == "rms"

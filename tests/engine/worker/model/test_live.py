"""A workload that is made of a command's own objects."""

from pathlib import Path

import pytest
import torch

from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model import live
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.recording.models import RecordedModel
from kernelopt.engine.worker.system import device


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: False)

    def load(model, *args, losses=()):
        target = Target("f", "f.py", train=bool(losses), commands=("python f.py",), symbol="f")
        recorded = RecordedModel(target, (0,), losses=losses)
        return live.load(Path(), live.StoppedCall(recorded, model, {}, [Case(args, {})], True, {}))

    return load


def test_the_backward_pass_starts_only_from_the_outputs_that_the_command_used(load):
    class Net(torch.nn.Linear):
        def forward(self, x):
            return self.bias * x, (self.weight * x).sum()

    net, x = Net(2, 2), torch.ones(2)
    pair = ModelPair(load(net, x, losses=("[1]",)))
    reference = pair.reference([])
    assert {name for name in reference if "gradient" in name} == {"output.gradient.weight"}
    assert {tensor.dtype for tensor in reference.values()} == {torch.float64}
    assert net.weight.dtype == torch.float32


@pytest.mark.slow
def test_what_an_optimizers_step_changes_has_a_float64_reference(load):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.full((4,), 2.0**-30), torch.optim.SGD([weight], lr=1.0)

    def step():
        optimizer.step()
        optimizer.zero_grad()

    pair = ModelPair(load(step))
    for _ in range(2):  # the gradient is there again for the second call
        pair.draw(draw.RECORDED, 0)
        values = [tensor.tolist() for tensor in pair.reference(pair.inputs).values()]
        assert sorted(values) == [[2.0**-30] * 4, [1 - 2.0**-30] * 4]
    assert (weight.dtype, weight.tolist()) == (torch.float32, [1.0] * 4)


def test_a_snapshot_keeps_views_and_marks_but_not_the_rest_of_a_data_set():
    data, net = torch.arange(100_000.0), torch.nn.Linear(1, 1)
    batch, shifted = data[5001:5009], data[5002:5010:2]
    batch.mark = "dynamic"
    first, second, module = Case((batch, shifted, net), {}).snapshot().args
    data.zero_()
    first[1] = -1
    assert (first[0], second.tolist()) == (5001, [-1, 5004, 5006, 5008])
    assert first.untyped_storage().nbytes() < 1000 and first.data_ptr() % 16 == 4
    assert first.mark == "dynamic" and module is net

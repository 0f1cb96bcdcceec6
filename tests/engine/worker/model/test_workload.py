import re
import sys

import pytest

from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.model import workload
from kernelopt.engine.worker.system import device

FACTORIES = """import torch
def swapped(): return (torch.randn(4),), torch.nn.ReLU()
def lacking(): import no_such_package
def fine_tuned():
    nn = torch.nn
    frozen, loaded = nn.Sequential(nn.BatchNorm1d(4)), nn.Sequential(nn.Linear(4, 4))
    parts = frozen.requires_grad_(False), nn.BatchNorm1d(4), loaded
    return nn.Sequential(*(part.eval() for part in parts)), torch.randn(2, 4)
def large(): return torch.nn.Linear(1000, 4), torch.randn(2000, 1000)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "factories.py").write_text(FACTORIES)
    return lambda factory, **mode: workload.load(
        tmp_path, Target("net", "factories.py", factory=factory, **mode)
    )


@pytest.mark.parametrize(
    "factory, cause",
    [
        ("swapped", "must return (module, inputs), not (tuple, ReLU)"),
        ("swaped", "does not define swaped; the nearest is swapped"),
        ("lacking", "--python names another interpreter"),
        (None, "kernelopt optimize -- python factories.py"),
    ],
)
def test_a_factory_that_cannot_be_used_says_why(load, factory, cause):
    with pytest.raises(UserCodeError, match=re.escape(cause)):
        load(factory)


def test_a_large_input_is_loaded_on_a_cpu_since_only_a_library_call_may_read_it(load):
    [case] = load("large").cases
    assert [tensor.numel() for tensor in case.tensors().values()] == [2_000_000]


def test_training_leaves_frozen_parts_in_eval_mode_but_not_a_model_that_was_loaded_so(load):
    frozen, norm, loaded = load("fine_tuned", train=True).module
    assert [part.training for part in (frozen[0], norm, loaded[0])] == [False, False, True]

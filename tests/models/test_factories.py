import re
import sys

import pytest

from kernelopt.engine.types import Target
from kernelopt.engine.worker import device, workload
from kernelopt.engine.worker.errors import TooLarge, UserCodeError

FACTORIES = """import torch
def swapped(): return (torch.randn(4),), torch.nn.ReLU()
def lacking(): import no_such_package
def large(): return torch.nn.ReLU(), torch.randn(2000, 1000)
"""


@pytest.mark.parametrize(
    "factory, error, cause",
    [
        ("swapped", UserCodeError, "must return (module, inputs), not (tuple, ReLU)"),
        ("swaped", UserCodeError, "does not define swaped; the nearest is swapped"),
        ("lacking", UserCodeError, "--python names another interpreter"),
        (None, UserCodeError, "kernelopt optimize -- python factories.py"),
        ("large", TooLarge, "a tensor of 2,000,000 elements"),
    ],
)
def test_a_factory_that_cannot_be_used_says_why(tmp_path, monkeypatch, factory, error, cause):
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "factories.py").write_text(FACTORIES)
    with pytest.raises(error, match=re.escape(cause)):
        workload.load(tmp_path, Target("net", "factories.py", factory=factory))

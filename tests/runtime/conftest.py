"""A real model, patched by the engine, for the tests of the shipped runtime."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine import patch
from kernelopt.engine.checkout import Checkout
from kernelopt.engine.plan import Candidate
from kernelopt.engine.study import Winner
from kernelopt.engine.types import Target
from tests.support.cli import SOURCE
from tests.support.engine import captured

# The first launch's input dies with it, and Inductor recycles that memory for the second's output.
MODEL = """import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(24, 24, bias=False)

    def forward(self, x, y):
        return y * self.linear(x).cos().sum(0).flip(0)


def build(batch=20):
    return Net(), (torch.randn(batch, 24), torch.randn(batch, 24))
"""


@pytest.fixture(scope="package")
def patched(tmp_path_factory):
    """The checkouts for a static and a dynamic compile. One window of two launches is replaced."""
    root, checkouts = tmp_path_factory.mktemp("original"), {}
    (root / "net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_VISIBLE_DEVICES", "")
        for name, options in (("static", {}), ("dynamic", {"dynamic": True})):
            target = Target("net.py:build", "net.py", factory="build", compile=options)
            with captured(root, target) as net:
                region = net.region("sum", "mul")
                winner = Winner(region, Candidate(region.baseline, "test", "restated"), None)
                changes = patch.build(Checkout(root), target, net.capture, [winner])
            checkouts[name] = Checkout(root).patched(changes).lay_out(tmp_path_factory.mktemp(name))
    return checkouts


@pytest.fixture(scope="package")
def facts(patched, tmp_path_factory):
    """What user.py saw. It is one process, since each would spend seconds importing torch."""
    folder = tmp_path_factory.mktemp("user")
    environment = {
        "PYTHONPATH": str(SOURCE),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
    }
    script = Path(__file__).with_name("user.py")
    done = subprocess.run(
        [sys.executable, script, patched["static"], patched["dynamic"], folder],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)

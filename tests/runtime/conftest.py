"""A real model, patched by the engine, for the tests of the shipped runtime."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core.types import Target
from kernelopt.engine.store.checkout import Checkout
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


class InPlace(torch.nn.Module):
    def forward(self, x, y):
        return x.mul_(y.sum(0))


def in_place():
    return InPlace(), (torch.randn(20, 24), torch.randn(20, 24))
"""


@pytest.fixture(scope="package")
def patched(tmp_path_factory):
    """A checkout for each way to compile. In each, one window of two launches is replaced."""
    root, checkouts = tmp_path_factory.mktemp("original"), {}
    (root / "net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_VISIBLE_DEVICES", "")
        for name, factory, options in (
            ("static", "build", {}),
            ("dynamic", "build", {"dynamic": True}),
            ("in_place", "in_place", {}),
        ):
            target = Target(f"net.py:{factory}", "net.py", factory=factory, compile=options)
            with captured(root, target) as net:
                region = net.region("sum", "mul")
                winner = net.winner(region, region.baseline, "restated")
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
        [sys.executable, script, *patched.values(), folder],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)

"""One rule through gates 1 to 3. The architecture page offers this file as the one to copy."""

import pytest

from tests.engine.codegen.support import passing
from tests.support.engine import captured_source

MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, x, bias):
        return (x + bias).relu()

def build():
    return Net(), (torch.randn(6, 40), torch.randn(40))
"""


@pytest.mark.slow  # as is every test that starts workers of its own
def test_its_kernel_passes_gates_1_to_3(tmp_path):
    with captured_source(tmp_path, MODEL) as net:
        region = net.region("relu")
        plan = passing(net, region, "pointwise-tiles")
        verdict = net.stage([net.winner(region, plan)]).check_model()
    assert verdict.passed, verdict.reason

"""The GPU's arithmetic rate, which bounds what a library call's replacement could gain."""

import subprocess
import sys

import pytest

from tests.support.cli import SOURCE
from tests.support.engine import captured_source

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = """import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return ({}).relu()

def build():
    return Net(), (torch.randn(256, 256),)
"""
TIMED = """
import sys, time
sys.path.insert(0, sys.argv[1])
import torch
from kernelopt.engine.worker.system import device

bandwidth_gbs = device.environment().bandwidth_gbs
small = torch.randn(64, 64, device="cuda")
small @ small  # as the model's own call has loaded cuBLAS by then
started = time.perf_counter()
rate = device.operations_per_byte()
seconds = time.perf_counter() - started
large = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
ms = min(device.gpu_ms(lambda: large @ large) for _ in range(5))
print(seconds, rate, 2 * 8192**3 / ms / bandwidth_gbs / 1e6)
"""


def test_it_is_quick_to_measure_and_holds_for_a_larger_matmul():
    output = subprocess.check_output([sys.executable, "-c", TIMED, SOURCE], text=True)
    seconds, rate, larger = map(float, output.split())
    print(f"{rate:.0f} operations per byte in {seconds:.2f} s, and {larger:.0f} at 8192")
    assert seconds < 0.5 and rate == pytest.approx(larger, rel=0.25)


@pytest.mark.parametrize("expression, is_measured", [("x @ x", True), ("x * x", False)])
def test_it_is_measured_only_for_a_model_with_library_calls(tmp_path, expression, is_measured):
    with captured_source(tmp_path, MODEL.format(expression)) as net:
        assert (net.capture.environment.operations_per_byte is not None) == is_measured

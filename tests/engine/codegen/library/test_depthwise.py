"""The sliding window on a call that Inductor makes. random_calls.py tries other geometries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library import depthwise
from tests.support.cli import SOURCE
from tests.support.engine import captured_source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("depthwise")]

# It has no padding, which cuDNN multiplies by a NaN weight and a CPU's library may not.
MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, image, filters, scale, residual):
        return F.relu6(F.conv2d(image, filters, groups=4) * scale + residual)

def build():
    image, residual = (torch.randn(20, *size, 4).movedim(-1, 1) for size in ((5, 7), (3, 5)))
    return Net(), (image, torch.randn(4, 1, 3, 3), torch.randn(4, 1, 1), residual)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def choose_fused(net):
    region = max(net.capture.regions, key=lambda region: len(region.kernels))
    return region, next(depthwise.apply(region))


def test_ragged_strips_pass_gates_1_and_2_with_their_epilogue(net):
    region, choice = choose_fused(net)
    assert choice.parameters["epilogue"] == "pointwise"
    verdict = net.try_plan(region, choice.configure({"vector": 4, "width": 3, "height": 2}).plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("change", [{"vector": 3}, {"width": 6}, {"height": 0}])
def test_a_config_from_another_size_is_refused_if_it_does_not_fit(net, change):
    _, choice = choose_fused(net)
    with pytest.raises(Unsupported):
        choice.configure(choice.config | change)


def test_padding_above_and_below_is_right_for_every_cut_of_the_rows():
    env = os.environ | {"PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": "1"}
    command = [sys.executable, Path(__file__).with_name("depthwise_rows.py")]
    found = json.loads(subprocess.check_output(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}))
    assert found == {"tried": 90, "wrong": []}

"""fp32 matmuls and convolutions on tensor cores, through all four gates."""

import pytest

from tests.support.cli import kernelopt

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = """import torch

class Product(torch.nn.Module):
    def forward(self, left, right):
        return left @ right

def build():
    return Product(), (torch.randn({0}, {1}), torch.randn({1}, {2}))
"""
CONVOLUTION = """import torch

def build():
    layer = torch.nn.ConvTranspose3d(24, 24, 5, stride=2, padding=2, groups=3, bias=False)
    return layer, (torch.randn(8, 24, 16, 24, 40),)
"""


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (4093, 4099, 4091)])
def test_a_large_matmul_is_taken_over(tmp_path, sizes):
    (tmp_path / "net.py").write_text(MODEL.format(*sizes))
    flags = ("--library-calls", "compete", "--out", tmp_path / "run")
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", *flags)
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target
    [replacement] = target["replacements"]
    baseline_error, error = replacement["errors"]
    assert replacement["recipe"]["rule"] in ("fp16x3", "fp16x3-on-load")
    assert error <= baseline_error


def test_a_convolution_that_cudnn_keeps_in_fp32_is_taken_over(tmp_path):
    (tmp_path / "net.py").write_text(CONVOLUTION)
    flags = ("--library-calls", "compete", "--out", tmp_path / "run")
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", *flags)
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target
    assert [it["recipe"]["rule"] for it in target["replacements"]] == ["fp16x3-patch-gemm"]

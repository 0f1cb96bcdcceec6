"""Profiling, ranking, gate 4 and the patch, which a run without a GPU never reaches."""

import shutil
from pathlib import Path

import pytest

from tests.support.cli import kernelopt

pytestmark = pytest.mark.usefixtures("no_gpu")

MODEL = """import torch
import pretend_gpu

class Net(torch.nn.Module):
    def forward(self, x, weight):
        return (x @ weight).relu()

def build():
    return Net(), (torch.randn(32, 8), torch.randn(8, 32))
"""


def test_a_faster_kernel_is_shipped_and_the_library_call_is_left_as_it_was(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    shutil.copy(Path(__file__).parents[1] / "support" / "pretend_gpu.py", tmp_path)
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target["reason"]
    [case], [replacement] = target["cases"], target["replacements"]
    assert case["speedup"] == pytest.approx(2, rel=0.01) and case["eager_ms"]
    assert replacement["library_call"] is None
    assert target["gates"][2]["reason"].endswith("and the library calls are unchanged")
    assert (tmp_path / "run" / "patch" / replacement["file"]).exists()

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


@pytest.mark.slow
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


# The replacement gains only in the first process that is given the patched checkout.
LUCKY_ONCE = """
import pathlib

pretend_gpu.Clock.is_launch_bound = True
if pathlib.Path(__file__).with_name("kernelopt_replacements").exists():
    seen = pathlib.Path({seen!r})
    pretend_gpu.REPLACEMENT_MS *= 2 if seen.exists() else 1
    seen.touch()
"""


@pytest.mark.slow
def test_a_launch_bound_gain_that_a_second_process_does_not_see_is_not_shipped(tmp_path):
    (tmp_path / "net.py").write_text(MODEL + LUCKY_ONCE.format(seen=str(tmp_path / "seen")))
    shutil.copy(Path(__file__).parents[1] / "support" / "pretend_gpu.py", tmp_path)
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"], result["patch_sha256"]) == (0, "kept", None)
    assert target["gates"][3]["reason"].endswith("in a second process")
    assert target["cases"][0]["speedup"] == pytest.approx(1, rel=0.01)


TWO_LAUNCHES = """import torch
import pretend_gpu

pretend_gpu.REPLACEMENT_MS = 2.25 * pretend_gpu.COMPILERS_MS
pretend_gpu.Clock.launch_ms = {launch_ms}

class Net(torch.nn.Module):
    def forward(self, x, y):
        return x.relu(), y.sigmoid()

def build():
    return Net(), (torch.randn(64), torch.randn(96))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launch_ms, outcome", [(40.0, "improved"), (4.0, "kept")])
def test_one_slower_launch_replaces_two_only_in_a_launch_bound_call(tmp_path, launch_ms, outcome):
    (tmp_path / "net.py").write_text(TWO_LAUNCHES.format(launch_ms=launch_ms))
    shutil.copy(Path(__file__).parents[1] / "support" / "pretend_gpu.py", tmp_path)
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, outcome), target["reason"]
    rules = [replacement["recipe"]["rule"] for replacement in target["replacements"]]
    assert rules == ["horizontal-fusion"] * (outcome == "improved")
    warns = "Search again if you turn on CUDA graphs" in (tmp_path / "run/report.md").read_text()
    assert warns == (outcome == "improved")

"""An edit on a real GPU, from its search to the change that makes it stale."""

import shutil
import subprocess
import sys

import pytest

from kernelopt.engine import optimize
from kernelopt.engine.config import command_target
from kernelopt.engine.core.types import AgentSettings, Job, Settings
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt

pytestmark = pytest.mark.gpu

OPS = """\
import torch
import triton
import triton.language as tl


@triton.jit
def double(x):
    return x * 2


@triton.jit
def kernel(x_ptr, out_ptr, n, F: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, F(tl.load(x_ptr + at, mask=at < n)), mask=at < n)


def apply(x):
    out, n = torch.empty_like(x), x.numel()
    kernel[(triton.cdiv(n, 64),)](x, out, n, double, BLOCK=64)
    return out
"""
BENCH = """\
import ops, torch
from triton.runtime.jit import KernelInterface

stock, grids = KernelInterface.__getitem__, []
if len(__import__("sys").argv) > 1:
    KernelInterface.__getitem__ = lambda kernel, grid: grids.append(grid) or stock(kernel, grid)
ops.apply(torch.randn(1 << 25, device="cuda"))
print(grids)
"""


def test_an_edit_applies_until_a_helper_changes(tmp_path):
    root, run = tmp_path / "repo", RunDirectory(tmp_path / "run")
    root.mkdir()
    (root / "ops.py").write_text(OPS)
    (root / "bench.py").write_text(BENCH)
    result = optimize.run(Job(str(root), (command_target("python bench.py"),)), run, lambda _: None)
    assert result.improved, result.targets[0].reason
    edited = run.read_patch()["ops.py"].decode()

    def state(text):
        (root / "ops.py").write_text(text)
        grids = subprocess.check_output([sys.executable, "-B", "bench.py", "show"], cwd=root)
        return str(1 << 19).encode() not in grids, kernelopt("check", "--repo", root)[0]

    assert state(f"# A comment.\n{edited}") == (True, 0)
    assert state(edited.replace("x * 2", "x / tl.max(x)")) == (False, 1)


@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")
def test_ncu_counts_one_launch_of_an_autotuned_kernel(tmp_path):
    configs = "[triton.Config({}, num_warps=warps) for warps in (1, 2)]"
    tuned = f"@triton.autotune({configs}, key=['n'])\n@triton.jit\ndef kernel"
    (tmp_path / "ops.py").write_text(OPS.replace("@triton.jit\ndef kernel", tuned))
    (tmp_path / "bench.py").write_text(BENCH)
    settings = Settings(llm="any", agents=AgentSettings(exchange=True))
    job = Job(str(tmp_path), (command_target(f"{sys.executable} bench.py"),), settings)
    directory = RunDirectory(tmp_path / "run")
    assert [each.outcome for each in optimize.run(job, directory, print).targets] == ["paused"]
    memos = (memo.value for memo in Journal(directory.journal).memos.values())
    counted = [list(it) for it in memos if isinstance(it, dict) and "kernel (0)" in it]
    assert counted == [["kernel (0)"]]

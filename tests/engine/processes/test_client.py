"""What goes wrong around a worker: its machine, its compiler cache, and what it says."""

import os
import subprocess
import sys
import uuid

import pytest

from kernelopt.engine.core import gpus
from kernelopt.engine.core.protocol import Describe, KernelJob
from kernelopt.engine.processes import compiler_cache
from tests.support.cli import SOURCE
from tests.support.engine import captured_source
from tests.support.sandboxed import needs_bubblewrap

MODEL = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        return x.sin() + 1
def build():
    return Net(), [torch.randn(8, 16)]
"""


def optimize(folder, source, *prefix):
    (folder / "net.py").write_text(source)
    words = [*prefix, sys.executable, "-m", "kernelopt", "optimize", "net.py:build", "--out", "run"]
    env = {**os.environ, "PYTHONPATH": str(SOURCE)}
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)


def test_a_secret_in_a_models_error_is_neither_printed_nor_stored(tmp_path, monkeypatch, no_gpu):
    known, shaped = uuid.uuid4().hex, f"hf_{uuid.uuid4().hex}"
    monkeypatch.setenv("GITHUB_TOKEN", known)
    (tmp_path / "secrets").write_text(f"{known} {shaped}")
    done = optimize(tmp_path, "raise ValueError(open('secrets').read())")
    stored = [file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert "ValueError: [redacted] [redacted]" in (tmp_path / "run/result.json").read_text()
    for text in (done.stdout, done.stderr, *stored):
        assert known not in text and shaped not in text


@needs_bubblewrap
def test_a_gpu_that_torch_cannot_use_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    dead_gpu = ("bwrap", "--bind", "/", "/", "--dev", "/dev", "--dir", "/dev/nvidia0")
    done = optimize(tmp_path, MODEL, *dead_gpu)
    assert done.returncode == 3
    assert "an NVIDIA GPU that torch" in done.stderr and "there is no GPU" not in done.stderr


@pytest.mark.parametrize(("visible", "is_expected"), [("", False), ("-1", False), ("7", True)])
def test_a_gpu_can_be_hidden_on_purpose(monkeypatch, visible, is_expected):
    monkeypatch.setattr(gpus, "_has_devices", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.is_expected() == is_expected


@pytest.mark.slow
def test_a_damaged_cache_heals(tmp_path, monkeypatch, no_gpu):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with captured_source(tmp_path, MODEL) as model:
        plan, folder = model.region("sin").baseline, model.workspace.cache
        jobs = [KernelJob(plan.steps[0], source=plan.source)]
        binaries = model.pool.compile(jobs, model.capture.environment)
        assert binaries[0].digest and not compiler_cache.repair(folder, "InductorError")
        for file in filter(lambda path: path.is_file(), folder.glob("[it]*/**/*")):
            os.truncate(file, file.stat().st_size // 2)
        model.pool.runner.close()
        assert model.pool.runner.ask(Describe()) == model.capture.environment  # captured again
        assert model.pool.compile(jobs, model.capture.environment) == binaries
        for file in folder.glob("triton/*/*.json"):
            file.write_text("")
        assert model.pool.compile(jobs, model.capture.environment) == binaries

"""A training script that never ends, under autocast and CUDA graphs."""

import contextlib

import pytest

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import Rehearse
from kernelopt.engine.core.protocol import CaptureModel, ExamineModel, LoadPatched, TimeModel
from kernelopt.engine.core.types import Host
from kernelopt.engine.gates import model
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

SCRIPT = """\
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).to(device)
compiled = torch.compile(net, mode="reduce-overhead")
optimizer = torch.optim.AdamW(net.parameters())
while True:
    with torch.autocast(device, torch.bfloat16):
        loss = compiled(torch.randn(16, 32, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_it_is_captured_examined_and_timed_as_it_runs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    root = str(tmp_path)
    with open_workspace(tmp_path, Host(), Clock(600, print)) as workspace:
        with Commands(workspace) as commands:
            [target] = commands.recording("python train.py").models
            assert commands.pool.runner.ask(Rehearse(root, target)).step_ms > 0
            assert commands.pool.runner.ask(CaptureModel(root, target)).regions
        assert (target.train, target.autocast) == (True, "bfloat16")
        with contextlib.closing(Worker(workspace)) as worker:
            worker.ask(LoadPatched(root, target, f"{root}/no_folder"))
            assert model.judge(worker.ask(ExamineModel(0, "model"))).passed
            for seed in range(2):  # the graphs are replayed again once their memory is measured
                [blocks] = worker.ask(TimeModel(seed)).cases
                assert min(blocks.baseline) > 0
                assert blocks.baseline_peak_bytes == blocks.candidate_peak_bytes > 0

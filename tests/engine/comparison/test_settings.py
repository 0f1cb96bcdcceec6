"""Other compile settings are measured, as advice."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine.comparison import settings
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import (
    Host,
    LibraryCall,
    Profile,
    RegionSummary,
    Target,
    TargetResult,
)
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.report.advice import advise
from kernelopt.engine.store.journal import Journal

MODEL = """\
import torch
from torch import nn
import pretend_gpu

class Net(nn.Linear):
    def forward(self, x):
        return (x @ self.weight.exp()).sin()  # freezing computes the first kernel ahead

def build():
    return Net(8, 8), (torch.randn(4, 8),)
"""
TARGET = Target("net.py:build", "net.py", factory="build")
SEARCHED = TargetResult(
    *(TARGET.name, TARGET.path, "model", "kept", ""),
    library_calls=(LibraryCall("extern_kernels.convolution", 2, 1.0),),
    regions=(RegionSummary("r", ("triton_poi_fused__native_batch_norm_0",), 1, 1.0, 1.0),),
    profile=Profile(4.0, 1.0, 1.0, busy_ms=2.0),
)


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_a_setting_is_advised_only_if_it_gains_and_is_measured_once(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    shutil.copy(Path(__file__).parents[2] / "support" / "pretend_gpu.py", tmp_path)
    journal, said = Journal(tmp_path / "journal.jsonl"), []

    with open_workspace(tmp_path.resolve(), Host(), Clock(600, said.append)) as workspace:
        result = settings.add_trials(TARGET, SEARCHED, workspace, journal)
        said.clear()
        assert (settings.add_trials(TARGET, SEARCHED, workspace, journal), said) == (result, [])

    graphs, freezing = result.settings_tried
    assert (graphs.setting, graphs.is_gain) == ("cuda-graphs", False)  # a CPU has none
    assert (freezing.setting, freezing.is_gain) == ("freezing", True)
    assert replace(result, settings_tried=()) == SEARCHED
    assert f"{freezing.speedup:.2f}x" in advise(result)[-1]

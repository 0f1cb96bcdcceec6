"""Each schedule of the softmax kernels for a GPU gives their results, NaN and infinities too."""

import shutil
from pathlib import Path

import pytest

from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.search import evaluator
from tests.engine.codegen.cuda_kernels.layers import CASES
from tests.support.engine import captured_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("CUDA kernels"),
]

RESCHEDULED = (
    "softmax-short-forward",
    "softmax-split-forward",
    "cross_entropy-short-forward",
    "cross_entropy-whole-forward",
    "masked_softmax-long-forward",
    "statistics-long-forward",
)
MODEL = """
import torch
from on_cpu import Wrappers

def build():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype) for shape, dtype in {inputs}]
    for x in inputs:
        if len(x) > 4:
            x[1], x[2], x[3, 5], x[4, 7] = torch.nan, -torch.inf, torch.nan, torch.inf
    return Wrappers({paths}), inputs
"""


@pytest.fixture(scope="module")
def net(wrappers, tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    shutil.copy(Path(__file__).with_name("on_cpu.py"), root)
    paths = [str(wrappers / f"{name}.py") for name in RESCHEDULED]
    inputs = [(CASES[name].shape, CASES[name].dtype) for name in RESCHEDULED]
    with captured_source(root, MODEL.format(paths=paths, inputs=inputs)) as net:
        yield net


def test_every_schedule_passes_gates_1_and_2(net, monkeypatch):
    monkeypatch.setattr(evaluator, "fresh_seed", lambda: 0)
    regions = [region for region in net.capture.regions if "prepare_softmax" in region.kernels[0]]
    singles = [region for region in regions if len(region.kernels) == 1]
    assert len(singles) >= len(RESCHEDULED)
    split_softmax = max(regions, key=lambda region: len(region.kernels))
    for region in (*singles, split_softmax):
        # Cooperating programs wait for each other, which takes the interpreter minutes.
        found = [each for each in find_schedules(region) if each.rule != "cooperative-reduction"]
        assert found, region.baseline.source
        for schedule in found:
            plan = resize_for_interpreter(schedule.plans[0])
            verdict = net.try_plan(region, plan)
            assert verdict.passed, f"{verdict.reason}\n{plan.source}"

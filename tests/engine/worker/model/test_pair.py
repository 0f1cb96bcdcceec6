"""A lazy layer, a plain tensor attribute, a Triton op, a bare launch and FlexAttention."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine.core.protocol import ExamineModel
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import model
from tests.support.engine import captured

TARGET = Target("unusual", "unusual.py", factory="build")


@pytest.mark.slow
def test_a_kernel_beside_them_passes_gate_3_against_float64():
    with captured(Path(__file__).parent, TARGET) as net:
        region = net.region("sin")
        source = re.sub(r"tl_math\.sin\(\w+\)", r"\g<0> / 3.0 * 3.0", region.baseline.source)
        plan = replace(region.baseline, source=source)
        staged = net.stage([net.winner(region, plan, "rounded otherwise")])
        launches = net.pool.confirmer.ask(staged.request)
        examination = net.pool.confirmer.ask(ExamineModel(0, "model"))
    verdict = model.judge_patched(launches, staged.files, examination)
    assert verdict.passed and verdict.reason.startswith("as close to float64"), verdict.reason

"""One rule through gates 1 to 3. The architecture page offers this file as the one to copy."""

import pytest

from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.codegen.schedules import find_schedules
from tests.support.engine import captured_source

RULE = "pointwise-tiles"
MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, x, bias):
        return (x + bias).relu()

def build():
    return Net(), (torch.randn(6, 40), torch.randn(40))
"""


@pytest.mark.slow  # as is every test that starts workers of its own
def test_each_of_its_schedules_passes_gates_1_to_3(tmp_path):
    with captured_source(tmp_path, MODEL) as net:
        region = net.region("relu")  # one word of Inductor's name for each of its kernels
        schedules = [each for each in find_schedules(region) if each.rule == RULE]
        assert schedules, "the rule gave nothing new, and the log says why"
        for schedule in schedules:
            plan = resize_for_interpreter(schedule.plans[0])
            verdict = net.try_plan(region, plan, rule=RULE)
            assert verdict.passed, f"{verdict.reason}\n{plan.source}"
            staged = net.stage([net.winner(region, plan)])
            staged.restart()  # gate 3 needs a process that has loaded no other patch
            verdict = staged.judge_loaded()
            print(schedule.parameters, verdict)
            assert verdict.passed, verdict.reason

"""Tidying changes a kernel's text, and neither its values nor its instructions."""

import ast
import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor import plan_text
from kernelopt.engine.codegen.emit import builder
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.codegen.tidy import simplify, tidy_compiled
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import LaunchPlan
from tests.engine.codegen.support import make_row_sum, region_of
from tests.support.cli import SOURCE

COMPILE = """
import json, pathlib, sys
from kernelopt.runtime import plans
for at, plan in enumerate(json.load(sys.stdin)):
    (path := pathlib.Path(f"plan{at}.py")).write_text(plan["source"])
    [step] = plan["steps"]
    kernel = plans.compile_step(getattr(plans.import_kernels(path), step["kernel"]), step, 90)
    path.with_suffix(".ptx").write_text(kernel.asm["ptx"].replace(step["kernel"], "kernel"))
"""
INTERPRET = """
import json, pathlib, sys, torch
from kernelopt.engine.worker.system import interpreter
from kernelopt.runtime import plans
interpreter.install()
plan, rows, sums = json.load(sys.stdin), torch.randn(49, 4096), torch.empty(4096)
(path := pathlib.Path("plan.py")).write_text(plan["source"])
plans.load_plan(plan, path, torch.device("cpu"))(None, [rows, sums], [])
torch.testing.assert_close(sums, rows.sum(0) / 2)
"""


def run(script, plans, folder, *, interpret):
    env = os.environ | {"PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": str(int(interpret))}
    command, text = [sys.executable, "-c", script], json.dumps(codec.encode(plans))
    subprocess.run(command, input=text, text=True, cwd=folder, env=env, check=True)


def tidy_body(*lines, fp32=("floats",)):
    [function] = ast.parse("\n    ".join(["def f(floats, halves, N: tl.constexpr):", *lines])).body
    simplify.simplify(function, fp32)
    simplify.join_lines(function)
    return [ast.unparse(statement) for statement in function.body]


def test_only_an_fp32_value_loses_its_cast_and_its_typed_constants():
    lines = ["v0 = tl.full([], 0.1, tl.float32)", "v1 = tl.load({})", "v2 = v1 * v0"]
    lines += ["v3 = v2.to(tl.float32)", "tl.store(floats, v3)"]
    in_fp32, in_fp16 = (tidy_body(*(x.format(p) for x in lines)) for p in ("floats", "halves"))
    assert in_fp32 == ["tl.store(floats, tl.load(floats) * 0.1)"]
    assert "tl.full([], 0.1, tl.float32)" in in_fp16[0] and ".to(tl.float32)" in "".join(in_fp16)


@pytest.mark.parametrize(
    "lines",
    [
        ["v0 = tl.load(floats)", "tl.store(floats, 0.0)", "tl.store(halves, v0)"],
        ["v0 = tl.load(floats)", "tl.store(floats + 1, v0)"],
        ["v0 = N - 9", "tl.store(floats, v0 // 2)"],
        ["v0 = N", "tl.store(floats, v0.to(tl.int8))"],
        ["v0 = tl.atomic_add(floats, 1.0)"],
        ["a = tl.load(floats)", "b = a", "a = a + 1", "tl.store(floats + a, b)"],
    ],
    ids=["past a store", "past an address", "a constant", "its alias", "an atomic", "reassigned"],
)
def test_a_line_stays_where_moving_it_would_change_the_kernel(lines):
    assert tidy_body(*lines) == lines


def test_a_plan_opens_with_its_formula():
    region = region_of(["tmp = triton_helpers.maximum(tmp, tmp * 0.5)"])
    about = ast.get_docstring(ast.parse(find_schedules(region)[0].plans[0].source))
    assert about.splitlines()[-1] == "out0 = max(in0, in0 * 0.5)"


def test_a_long_unrolled_sum_is_a_loop_that_agents_can_read_and_write():
    region = make_row_sum()
    plan = find_schedules(region, only="unrolled-reduction")[0].plans[0]
    assert plan.source.count("tl.load") == 1
    again = plan_text.read(region, plan_text.render(region, plan))
    assert again.steps[0].constants == plan.steps[0].constants
    assert codec.decode(LaunchPlan, codec.encode(plan)) == plan


def test_plans_with_one_source_and_other_sizes_are_other_code():
    one, other = (tidy_compiled(make_row_sum(length).baseline) for length in (49, 50))
    assert one.source == other.source and one.code != other.code
    [step] = one.steps
    assert replace(one, steps=(step.configure({"XBLOCK": 2}, 8),)).code == one.code


@pytest.mark.slow
def test_the_loop_of_a_long_sum_also_runs_in_the_interpreter(tmp_path, no_gpu):
    [schedule, *_] = find_schedules(make_row_sum(), only="unrolled-reduction")
    run(INTERPRET, schedule.plans[0], tmp_path, interpret=True)


@pytest.mark.slow
def test_the_instructions_stay_the_same(monkeypatch, tmp_path, no_gpu):
    region = make_row_sum()

    def list_plans():
        return [schedule.plans[0] for schedule in find_schedules(region)]

    tidied = [*list_plans(), tidy_compiled(region.baseline)]
    monkeypatch.setattr(builder, "tidy", lambda plan, captions: plan)
    monkeypatch.setattr(Emitter, "rolls_folds", False)
    plain = [*list_plans(), region.baseline]
    assert len(plain) == len(tidied) > 2
    run(COMPILE, [*tidied, *plain], tmp_path, interpret=False)
    texts = [(tmp_path / f"plan{at}.ptx").read_text() for at in range(2 * len(plain))]
    instructions = [re.findall(r"^\t([a-z@].*;)", text, re.M) for text in texts]
    assert all(instructions) and instructions[: len(plain)] == instructions[len(plain) :]

"""An edit leaves a file as acceptable to black and ruff as it was."""

import subprocess
import sys

import black
import pytest

from kernelopt.engine.backends.handwritten.edits import helpers, removal, style
from kernelopt.engine.backends.handwritten.helion import pins
from kernelopt.engine.backends.handwritten.triton.render import render
from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.recording import Call, Case, Edit, Launch, LaunchExpression, RowRange
from kernelopt.engine.core.types import Environment

TRITON = '''\
"""Squares."""

import math

import triton
import triton.language as tl


@triton.jit
def square_kernel(x_ptr, out_ptr, n_cols, mode: tl.constexpr, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0) * n_cols, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + cols, mask=cols < n_cols)
    tl.store(out_ptr + start + cols, x * x, mask=cols < n_cols)


def square(x, out, mode):
    block = 2 ** math.ceil(math.log2(x.shape[1]))
    square_kernel[(len(x),)](x, out, x.shape[1], mode, BLOCK=block)
'''
HELION = "import helion\n\n\n@helion.kernel\ndef square(x):\n    return x * x\n"


def edit_triton(source):
    facts = {"x": "(torch.float32, rows, 600)", "mode": "'fast'", "(len(x),)": "(rows,)"}
    site = LaunchExpression(0, tuple(facts.items()))
    launch = Launch("triton", "", "square_kernel", Step("", (), {}, ("1",) * 3, {}), site)
    rows = RowRange(8, 64, facts, "_kernelopt_size(x, 0)", "(rows * 2,)")
    edit = Edit("", "", {"BLOCK": 512, "TILES": 2, "num_warps": 2}, (4,), "tile", rows=rows)
    case = Case(Call("", "", "square", "", 0, (launch,)), launch)
    return render(source, {case: edit}, Environment("", "3.6.0", "", "NVIDIA H200"))


def edit_helion(source):
    rows = RowRange(8, 64, {"arguments": "(float32[rows][1])"})
    pin = pins.Pin("square", "", None, "1.4.0", "3.6.0", {"pid_type": "flat"}, rows=rows)
    return pins.apply(source, [pin])


def is_accepted(text):
    ruff = [sys.executable, "-m", "ruff"]
    checks = (["check", "--extend-select", "E,F,I,B,UP"], ["format", "--check"])
    runs = ([*ruff, *check, "--isolated", "-"] for check in checks)
    has_passed = not any(subprocess.run(run, input=text.encode()).returncode for run in runs)
    return has_passed and black.format_str(text, mode=black.Mode()) == text


@pytest.mark.parametrize(("source", "edit"), [(TRITON, edit_triton), (HELION, edit_helion)])
def test_a_file_passes_with_its_edit_and_again_without_it(source, edit):
    edited = style.keep(source, edit(source))
    removed = removal.remove(edited, [0])
    assert "kernelopt" in edited and "kernelopt" not in removed
    assert [*map(is_accepted, (source, edited, removed))] == [True] * 3
    assert removal.only_removes(edited, removed)


def test_the_helpers_need_no_formatting():
    assert is_accepted(helpers.RUNTIME.read_text())


def test_another_width_or_newline_is_kept_and_another_style_is_left_alone():
    call = f"f({', '.join(['argument'] * 10)})\r\n"
    assert style.keep(call, f"{call}x=1\r\n") == f"{call}x = 1\r\n"
    assert style.keep("x = 'a'\n", "x = 'a'\ny=1\n") == "x = 'a'\ny=1\n"

import csv

import pytest

from kernelopt.cli import main
from kernelopt.engine.kernelbench import table
from kernelopt.engine.kernelbench.table import Row
from tests.support.cli import kernelopt

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def get_inputs():
    return [torch.randn(8, 40)]

def get_init_inputs():
    return []
"""
PICKY = """
import torch

class Model(torch.nn.Linear):
    def __init__(self, width):
        super(Model, self).__init__(width, width, bias=False)

    @torch.compiler.disable
    def check(self, x, rows):
        assert {}

    def forward(self, x, rows):
        self.check(x, rows)
        return x @ self.weight

def get_inputs():
    return [torch.randn(8, 40), torch.arange(8)]

def get_init_inputs():
    return [40]
"""


@pytest.fixture
def checkout(tmp_path):
    level = tmp_path / "KernelBench" / "level1"
    level.mkdir(parents=True)
    for name, forward in (("1_Gram", "x @ x.T"), ("2_Broken", "x @ x"), ("10_Other", "x")):
        (level / f"{name}.py").write_text(PROBLEM.format(forward))
    return tmp_path


@pytest.mark.slow
def test_problems_take_turns_and_a_second_call_repeats_no_finished_one(checkout, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(checkout / "cache"))
    out, runs = checkout / "rows.csv", checkout / "runs"
    flags = ("--out", out, "--runs", runs, "--jobs", "2", "--commit", "abc")

    code, printed = kernelopt("bench", checkout, "1/1,2", *flags)
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert (code, printed["unfinished"]) == (3, 0)
    assert [(r["problem"], r["outcome"], r["speedup"], r["commit"]) for r in rows] == [
        ("1", "kept", "1", "abc"),
        ("2", "failed", "1", "abc"),
    ]
    assert "2_Broken.py:6" in rows[1]["detail"]

    finished_at = (runs / "1-1" / "result.json").stat().st_mtime_ns
    code, printed = kernelopt("bench", checkout, "1/1", *flags)
    assert (code, printed["means"][0]["problems"]) == (0, 1)
    assert (runs / "1-1" / "result.json").stat().st_mtime_ns == finished_at
    assert len(table.read(out)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision, holds",
    [
        ("tf32", "torch.get_float32_matmul_precision() == 'high' and x.dtype == torch.float32"),
        ("bf16", "x.dtype == self.weight.dtype == torch.bfloat16 and rows.dtype == torch.int64"),
    ],
)
def test_a_problem_runs_in_the_precision_asked_for(checkout, precision, holds):
    problem = checkout / "KernelBench/level1/3_Picky.py"
    problem.write_text(text := PICKY.format(holds))
    out = checkout / "rows.csv"
    flags = ("--out", out, "--runs", checkout / "runs", "--precision", precision)

    assert kernelopt("bench", checkout, "1/3", *flags)[0] == 0
    assert [(row.outcome, row.precision) for row in table.read(out)] == [("kept", precision)]
    assert problem.read_text() == text


@pytest.mark.gpu
@pytest.mark.xdist_group("whole GPU")
def test_max_autotune_is_timed_beside_a_competing_search(checkout):
    out = checkout / "rows.csv"
    flags = ("--library-calls", "compete", "--tuner", "--out", out, "--runs", checkout / "runs")
    kernelopt("bench", checkout, "1/1", *flags)
    [row] = table.read(out)
    assert row.outcome != "failed", row.detail
    assert row.tuner_speedup not in (None, 1.0) and row.over_tuner not in (None, 1.0)


def test_an_undecided_problem_is_unfinished(checkout, capsys):
    out = checkout / "rows.csv"
    table.write(out, [Row(1, 1, "Gram", "undecided", commit="abc")])
    flags = ("--out", str(out), "--commit", "abc", "--stop-after", "0.001s")
    assert main(["bench", str(checkout), "1/1", *flags]) == 3
    assert "1 unfinished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, content, cause",
    [
        (["1/3"], None, "no problem 1/3"),
        (["one"], None, "give LEVEL or LEVEL/NUMBER"),
        (["--jobs", "0"], None, "at least 1"),
        ([], "a,b\n1,2\n", "other columns"),
        ([], f"{','.join(table.COLUMNS)}\n1,1,x,kept,1,,,,,,,1,,,old,\n", "from commit old"),
        ([], f"{','.join(table.COLUMNS)}\n1,1,x,kept,1,,,,,,,1,,,new,,,bf16\n", "new in bf16"),
    ],
)
def test_bad_input_is_refused_and_the_file_is_left(checkout, capsys, words, content, cause):
    out = checkout / "rows.csv"
    if content:
        out.write_text(content)
    assert main(["bench", str(checkout), *words, "--out", str(out), "--commit", "new"]) == 2
    assert cause in capsys.readouterr().err
    assert (out.read_text() if out.exists() else None) == content

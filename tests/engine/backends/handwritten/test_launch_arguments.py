"""Tuples and jit functions as a launch's arguments, in `verify` and in the search."""

from pathlib import Path

import pytest

from kernelopt.engine import optimize
from kernelopt.engine.backends.summary import explain_none_passed
from kernelopt.engine.config import command_target
from kernelopt.engine.core.types import Job, Verdict
from kernelopt.engine.store.journal import Trial
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt

ZOO = Path(__file__).resolve().with_name("argument_zoo")


@pytest.mark.slow
@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_verify_compiles_and_passes_them(has_gpu, monkeypatch):
    if not has_gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, result = kernelopt("verify", ZOO / "reference.py", ZOO / "candidate.py")
    assert [gate["status"] for gate in result["gates"][:3]] == ["passed"] * 3, result


@pytest.mark.slow
def test_they_are_searched_and_their_guards_let_them_through(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = Job(str(ZOO), (command_target("python bench.py"),))
    result = optimize.run(job, RunDirectory(tmp_path), lambda _: None)
    assert [target.name for target in result.targets] == ["ops.py:by_tuples", "ops.py:by_function"]
    for target in result.targets:
        assert [gate.status for gate in target.gates] == ["passed"] * 3 + ["not-run"], target.reason


def test_the_summary_names_the_gate_that_refused():
    def refused(gate, reason):
        return Trial("", "", "", "screen", "", "", Verdict(gate, "failed", reason))

    first, second = refused("static", "it does not compile"), refused("correctness", "it is off")
    assert explain_none_passed("2 edits", [first, first]).endswith("gate 1 (it does not compile)")
    assert explain_none_passed("2 edits", [first, second]).endswith("gate 2 (it is off)")

import json
import subprocess
import sys
import time

import pytest

from kernelopt.engine.core.types import GATES, SCHEMA
from tests.engine.verify.bench import Pair
from tests.engine.verify.catalogue import ADD, MATMUL
from tests.support.cli import SEEDED


def verify(reference, candidate, *flags):
    command = [sys.executable, *SEEDED, "verify", reference, candidate, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


@pytest.fixture(autouse=True)
def importable(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "src"))


def test_a_correct_kernel_is_unmeasured_without_a_gpu(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    files = MATMUL.submit(folder)
    done = verify(files.reference, files.candidate, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["verdict"], result["schema"]) == ("unmeasured", SCHEMA)
    assert [gate["name"] for gate in result["gates"]] == list(GATES)
    assert [gate["status"] for gate in result["gates"]] == [*["passed"] * 3, "not-run"]
    assert result["replaced_library_calls"] == ["aten.mm"]
    assert (result["cases"], result["environment"]["gpu"]) == ([], None)


def test_a_faulty_kernel_is_rejected_with_its_reason(folder):
    files = Pair("Add", "side_thread.Add").submit(folder)
    done = verify(files.reference, files.candidate)
    assert done.returncode == 1, done.stdout + done.stderr
    verdict, static, *_ = done.stdout.splitlines()
    assert verdict == "rejected"
    assert static.split()[:3] == ["static", "failed", "allowlist:"]


@pytest.mark.parametrize(
    ("role", "text", "complaint"),
    [
        ("candidate", None, "unusable.py"),
        ("candidate", "class Model: ...", "does not define ModelNew"),
        ("reference", "raise ValueError('no weights')", "unusable.py:1: ValueError: no weights"),
    ],
)
def test_unusable_files_are_bad_input(folder, tmp_path, role, text, complaint):
    files, unusable = ADD.submit(folder), tmp_path / "unusable.py"
    if text:
        unusable.write_text(text)
    paths = {"reference": files.reference, "candidate": files.candidate, role: unusable}
    done = verify(*paths.values(), "--json")
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert complaint in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_candidate_that_hangs_is_rejected_within_the_budget(folder):
    files, start = Pair("Add", "hanging.Add").submit(folder), time.monotonic()
    done = verify(files.reference, files.candidate, "--budget", "25s", "--json")
    assert time.monotonic() - start < 25 + 15
    assert done.returncode == 1, done.stdout + done.stderr
    assert json.loads(done.stdout)["gates"][0]["rule"] == "timeout"

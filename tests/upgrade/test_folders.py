"""The replacement folder that the first release wrote, before and after its next follow-up."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelopt.engine.core.types import Target
from tests.support.cli import SOURCE, kernelopt
from tests.support.folders import add, commit
from tests.support.local_repo import FACTORY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu")]

TESTS = Path(__file__).parents[1]
FOLDER = "kernelopt_replacements"
ENTRY = "relu_2c316a61.py"

# The second checkout is imported first, while no compiler is loaded, and so hooks in lazily.
USER = """
import json, runpy, sys, torch
untouched, migrated = sys.argv[1:]
build = runpy.run_path(f"{migrated}/net.py")["build"]
loaded = [name for name in ("torch._inductor", "torch._dynamo") if name in sys.modules]
from kernelopt.engine.worker.system import interpreter
interpreter.install()

def use():
    torch._dynamo.reset()
    model, inputs = build()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model)(*inputs), model(*inputs))

use()
runpy.run_path(f"{untouched}/net.py")
use()
activate = lambda root: runpy.run_path(f"{root}/kernelopt_replacements/runtime.py")["activate"]()
print(json.dumps([loaded, *([it.hits, it.misses] for it in map(activate, sys.argv[1:]))]))
"""


@pytest.fixture
def project(tmp_path):
    root = shutil.copytree(TESTS / "released/finished-run/patch", tmp_path / "untouched")
    shutil.copy(TESTS / "support/pretend_gpu.py", root)
    manifest = root / FOLDER / "manifest.json"
    # The CPU and CUDA builds of one torch generate the same kernels here.
    manifest.write_text(manifest.read_text().replace("2.13.0+cpu", torch.__version__))
    return root


def test_it_activates_untouched_and_migrated_in_one_process(project, tmp_path):
    migrated = shutil.copytree(project, tmp_path / "migrated")
    commit(migrated, {"other.py": FACTORY.encode()})
    add(migrated, "a", target=Target("other.py:build", "other.py", factory="build"))
    shutil.copy(project / "net.py", migrated)  # as a module that still has the old line
    env = {"PYTHONPATH": f"{SOURCE}:{project}", "TRITON_INTERPRET": "1", "KERNELOPT_REPORT": "1"}
    command = [sys.executable, "-c", USER, project, migrated]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[], [{ENTRY: 1}, {}], [{ENTRY: 1}, {}]]
    assert f"{ENTRY} (net.py:build) launches=1" in done.stderr


def test_check_puts_it_through_the_gates(project):
    """Only a CPU's entry can be checked here, as far as gate 3, which needs it to launch."""
    (project / "pretend_gpu.py").write_text("")
    manifest = project / FOLDER / "manifest.json"
    text = manifest.read_text().replace('"a pretend GPU"', "null")
    manifest.write_text(text.replace('"capability": 90', '"capability": null'))
    before = sorted(project.rglob("*"))
    code, result = kernelopt("check", "--repo", project)
    assert code == 3 and "the performance gate" in result["targets"][0]["reason"], result
    assert sorted(project.rglob("*")) == before


def test_a_search_has_it_as_its_baseline_and_migrates_it(project, tmp_path):
    """A second kernel is added to the model, so that there is something left to win."""
    net = project / "net.py"
    net.write_text(
        net.read_text().replace("(x @ weight).relu()", "((x @ weight).relu() @ weight.T).sin()")
    )
    code, result = kernelopt("optimize", f"{net}:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"], result["retired"]) == (0, "improved", []), target["reason"]
    subprocess.run(["git", "apply", tmp_path / "run/patch.diff"], cwd=project, check=True)
    [file] = (project / FOLDER).glob("targets/*.json")
    names = {entry["name"] for entry in json.loads(file.read_text())["replacements"]}
    assert names == {ENTRY, *(each["name"] for each in target["replacements"])}
    # The made-up clock gives a replacement 4 ms, and a kernel of the compiler's 8.
    assert target["cases"][0]["baseline_ms"] == pytest.approx(4 + 8, abs=0.1)

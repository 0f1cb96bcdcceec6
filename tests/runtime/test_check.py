"""`kernelopt check` on a patched checkout. Being current takes a GPU: see tests/gpu."""

import json
import shutil

import pytest
import torch

from kernelopt.engine import check
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.backends.inductor.staged import StagedModel
from kernelopt.engine.config import Config
from kernelopt.engine.core.protocol import Failure
from kernelopt.engine.core.types import CaseTiming, Host, Settings, Verdict
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import WorkerPool
from kernelopt.engine.search import confirm
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import RunDirectory
from tests.runtime.conftest import MODEL
from tests.support.cli import kernelopt
from tests.support.folders import claim_verified_on

pytestmark = [pytest.mark.xdist_group("runtime"), pytest.mark.usefixtures("no_gpu")]

TARGET_FILE = "kernelopt_replacements/targets/*.json"


@pytest.mark.parametrize(
    "file, old, new, code, cause",
    [
        ("net.py", "", "", 3, "there is no GPU to measure on"),
        ("net.py", "batch=20", "batch=21", 1, "has other shapes or types now"),
        ("net.py", "import kernelopt", "# import kernelopt", 1, "nothing activates"),
        (
            "kernelopt_replacements/kernels/*mul*.py",
            "tl_math.cos",
            "tl_math.sin",
            1,
            "correctness gate",
        ),
        (TARGET_FILE, torch.__version__, "2.0.0", 1, "was verified for torch 2.0.0"),
    ],
    ids=["unchanged", "new shapes", "not activated", "edited kernel", "other torch"],
)
@pytest.mark.slow
def test_it_says_what_changed(patched, tmp_path, file, old, new, code, cause):
    repo = shutil.copytree(patched["static"], tmp_path / "repo")
    [path] = repo.glob(file)
    path.write_text(path.read_text().replace(old, new))
    exit_code, result = kernelopt("check", "--repo", repo)
    [target] = result["targets"]
    assert exit_code == code and cause in target["reason"], target
    failed_a_gate = bool(target["stale"] and target["stale"]["failed_a_gate"])
    assert failed_a_gate == (cause in ("nothing activates", "correctness gate"))


@pytest.mark.slow
def test_of_two_targets_entries_for_one_region_it_gates_the_one_that_runs(patched, tmp_path):
    """Two follow-ups that were merged may leave this."""
    repo = shutil.copytree(patched["static"], tmp_path / "repo")
    [file] = repo.glob(TARGET_FILE)
    twin = json.loads(file.read_text())
    twin["target"]["name"] = twin["replacements"][0]["name"] = "twin"
    file.with_name("twin.json").write_text(json.dumps(twin))
    _, result = kernelopt("check", "--repo", repo)
    assert [target["status"] for target in result["targets"]] == ["undecided"] * 2, result


def test_a_repo_without_replacements_has_nothing_stale(tmp_path):
    exit_code, result = kernelopt("check", "--repo", tmp_path)
    assert (exit_code, result["targets"]) == (0, [])


def damaged(patched, tmp_path, pattern):
    repo = shutil.copytree(patched["static"], tmp_path / "repo")
    [path] = repo.glob(pattern)
    path.unlink()
    return repo


@pytest.mark.slow
def test_a_folder_without_its_data_is_stale_and_a_refresh_removes_it(patched, tmp_path):
    repo, run = damaged(patched, tmp_path, TARGET_FILE), RunDirectory(tmp_path / "run")
    exit_code, result = kernelopt("check", "--repo", repo, "--refresh", "--out", run.path)
    [target] = result["targets"]
    assert (exit_code, target["stale"]["folder"]) == (1, "kernelopt_replacements")
    after = Checkout(repo).patched(run.read_patch())
    assert prune.is_removal(Checkout(repo).read, after.patch)
    assert after.read("net.py").decode() == MODEL
    files = (file for file in repo.glob("kernelopt_*/**/*") if file.is_file())
    assert not any(after.read(str(f.relative_to(repo))) for f in files if f.suffix != ".pyc")


@pytest.mark.slow
def test_a_damaged_target_file_is_bad_input(patched, tmp_path):
    repo = shutil.copytree(patched["static"], tmp_path / "repo")
    next(repo.glob(TARGET_FILE)).write_text('{"version": 2, "repl')
    assert kernelopt("check", "--repo", repo) == (2, None)


@pytest.mark.parametrize(
    "pattern, cause",
    [
        ("kernelopt_*/runtime/wrapper.py", "wrapper.py is missing"),
        ("kernelopt_*/kernels/*mul*.py", ".py is missing"),
        ("net.py", "nothing activates"),
    ],
)
@pytest.mark.slow
def test_a_missing_part_is_stale_even_for_another_gpu(patched, tmp_path, pattern, cause):
    repo = damaged(patched, tmp_path, pattern)
    if pattern == "net.py":
        (repo / pattern).write_text(f"{MODEL}# import kernelopt_replacements\n")
    claim_verified_on(repo, gpu="NVIDIA H200", capability=90)
    exit_code, result = kernelopt("check", "--repo", repo)
    assert exit_code == 1 and cause in result["targets"][0]["reason"]


@pytest.mark.slow
def test_it_holds_replacements_to_the_configs_memory_limit(patched, monkeypatch):
    """Only a GPU measures memory, so the gates' own figures are made up."""

    def measure(*_):
        case = CaseTiming("", 2, 1, 2, 2, 2, 0, baseline_peak_bytes=0, optimized_peak_bytes=500)
        return Verdict("performance", "passed", ""), (case,)

    monkeypatch.setattr(confirm, "judge_speed", measure)
    monkeypatch.setattr(StagedModel, "has_gpu", True)
    monkeypatch.setattr(StagedModel, "peak_bytes", lambda *_: 1000)
    config = Config(settings=Settings(max_memory_growth=0.1))
    [target] = check.run(patched["static"], config, Host(), lambda _: None).targets
    assert target.status == "stale" and "max-memory-growth is 10%" in target.reason


@pytest.mark.slow
def test_a_compiler_that_dies_decides_nothing(patched, monkeypatch):
    def compile(*_, **__):
        raise WorkerFailed(Failure("crash", "the worker died: Killed"))

    monkeypatch.setattr(WorkerPool, "compile", compile)
    [target] = check.run(patched["static"], Config(), Host(), lambda _: None).targets
    assert (target.status, target.stale) == ("undecided", None)

"""From a changed model to a branch that is faster for someone without kernelopt."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import kernelopt
from tests.support.folders import claim_verified_on
from tests.support.local_repo import LocalRepo

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = Path(__file__).parents[1] / "recorded" / "source" / "model.py"


@pytest.fixture(scope="module")
def follow_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("follow-up", numbered=False)
    repo = LocalRepo(folder / "repo")
    repo.change({"README.md": "Models\n"}, {"model.py": MODEL.read_text()})
    refs = ("--base", "main", "--head", "feature")
    code, result = kernelopt("pr", "--repo", repo.path, *refs, "--out", folder / "run")
    assert (code, [target["outcome"] for target in result["targets"]]) == (0, ["improved"]), result
    repo.git("switch", "kernelopt/feature")
    return repo.path


def use(repo, cache, batch=16, **env):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("plain_user.py"), str(batch)],
        cwd=repo,
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(cache), "PYTHONPATH": "", **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    print(batch, env, facts)
    return facts | {"ran": {name.split("_")[0] for name in facts["kernels"]}, "log": done.stderr}


def test_the_branch_is_faster_cold_and_from_the_cache(follow_up, tmp_path):
    cold, cached = use(follow_up, tmp_path), use(follow_up, tmp_path)
    disabled = use(follow_up, tmp_path, KERNELOPT_DISABLE="1")
    assert (cold["from_cache"], cached["from_cache"]) == (False, True)
    assert (cold["ran"], cached["ran"], disabled["ran"]) == ({"kernelopt"},) * 2 + ({"triton"},)
    assert disabled["ms"] > 1.03 * max(cold["ms"], cached["ms"])


def test_the_report_at_exit_counts_the_launches(follow_up, tmp_path):
    facts = use(follow_up, tmp_path, KERNELOPT_REPORT="1")
    assert "launches=32 fallbacks=0\n" in facts["log"]  # as many as plain_user.py makes calls


def test_another_batch_size_gets_the_compilers_kernel(follow_up, tmp_path):
    other = use(follow_up, tmp_path, batch=12)
    assert other["ran"] == {"triton"}
    assert other["log"].count("using the compiler's kernel") == 1


def test_a_gpu_of_another_size_gets_the_compilers_kernel(follow_up, tmp_path):
    checkout = shutil.copytree(follow_up, tmp_path / "checkout")
    claim_verified_on(checkout, multiprocessors=1)
    other = use(checkout, tmp_path / "cache")
    assert other["ran"] == {"triton"}
    assert other["log"].count("was verified on another GPU") == 1


def test_check_finds_the_replacement_current(follow_up):
    code, result = kernelopt("check", "--repo", follow_up)
    assert (code, [target["status"] for target in result["targets"]]) == (0, ["current"]), result

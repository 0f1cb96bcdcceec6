"""Stale replacements go, through the real engine. These were made on a CPU, so one may judge."""

import shutil

import pytest

from tests.runtime.conftest import MODEL
from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

pytestmark = [pytest.mark.xdist_group("runtime"), pytest.mark.usefixtures("no_gpu")]


@pytest.fixture
def repo(patched, tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    shutil.copytree(patched["static"], repo.path, dirs_exist_ok=True)
    return repo


@pytest.mark.slow
def test_a_change_that_leaves_nothing_to_replace_gets_a_branch_without_the_folder(repo):
    edit = ("y * self.linear(x).cos().sum(0).flip(0)", "self.linear(x)")
    repo.change({}, {"net.py": (repo.path / "net.py").read_text().replace(*edit)})

    code, result = kernelopt("pr", "--repo", repo.path, "--base", "main", "--no-compare")

    assert (code, [target["outcome"] for target in result["targets"]]) == (0, ["kept"])
    repo.git("switch", result["branch"])
    assert repo.git("ls-files") == "net.py"
    assert (repo.path / "net.py").read_text() == MODEL.replace(*edit)


@pytest.mark.slow
def test_a_refresh_removes_what_a_deleted_target_left(repo, tmp_path):
    repo.commit({"net.py": None, "README.md": "Models\n"})

    code, result = kernelopt("check", "--repo", repo.path, "--refresh", "--out", tmp_path / "run")

    assert (code, result["targets"][0]["reason"]) == (1, "net.py:build no longer exists")
    repo.git("apply", "--index", tmp_path / "run" / "patch.diff")
    assert repo.git("ls-files") == "README.md"

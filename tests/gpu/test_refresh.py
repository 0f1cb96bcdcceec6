"""A merged replacement through a torch upgrade, and through a later run."""

import pytest

from tests.support import recorded
from tests.support.cli import kernelopt
from tests.support.folders import claim_verified_on
from tests.support.local_repo import LocalRepo

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]


def test_a_refresh_makes_it_current_and_a_later_run_keeps_it(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    repo.commit(recorded.source())
    kernelopt("optimize", repo.path / "model.py", "--out", tmp_path / "first")
    repo.git("apply", tmp_path / "first" / "patch.diff")
    claim_verified_on(repo.path, torch="2.0.0")

    code, found = kernelopt("check", "--repo", repo.path, "--refresh", "--out", tmp_path / "again")

    assert (code, found["refresh"]["targets"][0]["outcome"]) == (1, "improved"), found
    assert {each["method"] for each in found["refresh"]["targets"][0]["renewals"]} == {"rebuilt"}
    repo.git("apply", tmp_path / "again" / "patch.diff")
    [file] = repo.path.glob("kernelopt_replacements/targets/*.json")
    assert '"2.0.0"' not in file.read_text()
    assert kernelopt("check", "--repo", repo.path)[0] == 0
    _, later = kernelopt("optimize", repo.path / "model.py")
    assert later["targets"][0]["outcome"] == "improved" or later["patch_sha256"] is None, later

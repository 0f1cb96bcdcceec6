"""`kernelopt check --refresh` after an upgrade, through real workers on the pretend GPU."""

import json
import shutil

import pytest
import torch

from tests.support.local_repo import LocalRepo
from tests.support.pretend_machine import make_python
from tests.support.renewal import merge_follow_up, refresh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("renew")]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    python = make_python(folder / "machine")
    return python, *merge_follow_up(folder, python)


@pytest.fixture
def repo(merged, tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    shutil.copytree(merged[1].path, repo.path, dirs_exist_ok=True)
    [file] = repo.path.glob("kernelopt_replacements/targets/*.json")
    file.write_text(file.read_text().replace(torch.__version__, "2.0.0"))
    repo.commit({})
    return repo


def test_entries_are_rebuilt_with_no_search_and_one_line_changes(merged, repo, tmp_path):
    result, _ = refresh(repo, merged[0], tmp_path / "run")

    [target], searched = result["targets"], merged[2]
    assert [each["method"] for each in target["renewals"]] == ["rebuilt", "rebuilt"]
    assert {bool(each["library_call"]) for each in target["replacements"]} == {True, False}
    assert (target["trials"], result["retired"]) == (2, []) and searched["trials"] > 2
    assert target["gates"][2]["reason"] == searched["gates"][2]["reason"]
    assert target["gates"][3]["reason"].endswith("two processes")
    assert repo.git("diff", "--numstat").split()[:-1] == ["1", "1"]


def test_only_what_has_no_usable_recipe_or_plan_is_searched(merged, repo, tmp_path):
    [file] = repo.path.glob("kernelopt_replacements/targets/*.json")
    data = json.loads(file.read_text())
    library, kernel = data["replacements"]
    library["recipe"] = {"proposer": "agents"}
    kernel["recipe"]["rule"] = "a-rule-of-old"
    file.write_text(json.dumps(data))
    broken = repo.path / "kernelopt_replacements" / kernel["file"]
    broken.write_text(broken.read_text().replace(".sin(", ".cos("))

    result, stored = refresh(repo, merged[0], tmp_path / "run")

    [target] = result["targets"]
    assert [each["method"] for each in target["renewals"]] == ["stored", "searched"]
    assert [each["name"] for each in result["retired"]] == [kernel["name"]]
    assert len(stored["replacements"]) == 2
    assert [each["kernels"] for each in target["regions"] if each["trials"] > 1] == [
        kernel["replaces"]
    ]

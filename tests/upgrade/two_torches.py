"""A folder that was made under one torch is refreshed under another. `make test-newest` runs it."""

import os

import pytest
import torch

from tests.support.pretend_machine import make_python
from tests.support.renewal import merge_follow_up, refresh


@pytest.mark.usefixtures("no_gpu")
def test_each_entry_is_rebuilt_with_no_search(tmp_path):
    older = make_python(tmp_path / "older", os.environ["KERNELOPT_TEST_OLDER_PYTHON"])
    repo, searched = merge_follow_up(tmp_path, older)

    result, stored = refresh(repo, make_python(tmp_path / "newer"), tmp_path / "run")

    [target], count = result["targets"], len(searched["replacements"])
    assert [each["method"] for each in target["renewals"]] == ["rebuilt"] * count
    assert (target["trials"], result["retired"]) == (count, [])
    assert [each["torch"] for each in stored["verified_on"]] == [torch.__version__]
    recipes = [each["recipe"] for each in searched["replacements"]]
    assert all(entry["recipe"] in recipes for entry in stored["replacements"])

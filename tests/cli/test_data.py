"""A command's data and outputs, through the whole product."""

import pytest

from tests.support.cli import kernelopt
from tests.support.local_repo import CONFIG, LocalRepo
from tests.support.sandboxed import needs_bubblewrap, needs_landlock

TRAIN = """\
import os
os.makedirs("out")
with open("out/log", "w") as log:
    log.write(open("data/train.bin").read())
raise SystemExit("read " + open("out/log").read())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "sandbox",
    [
        pytest.param("bubblewrap", marks=needs_bubblewrap),
        pytest.param("landlock", marks=needs_landlock),
    ],
)
def test_a_command_reads_ignored_data_only_once_it_is_shown(tmp_path, sandbox):
    repo = LocalRepo(tmp_path / "repo")
    files = {".gitignore": "*.bin", "data/train.bin": "tokens", "data/prepare.py": ""}
    repo.change({**files, CONFIG: "targets: [command: python train.py]"}, {"train.py": TRAIN})
    words = ("pr", "--repo", repo.path, "--base", "main", "--sandbox", sandbox)

    [hidden] = kernelopt(*words)[1]["targets"]
    [shown] = kernelopt(*words, "--data", repo.path / "data")[1]["targets"]

    assert "'data/train.bin'" in hidden["reason"] and "--data" in hidden["reason"]
    assert "read tokens" in shown["reason"]
    assert not (repo.path / "out").exists()

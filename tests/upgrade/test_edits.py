"""The first release's edits have no fingerprint. They are reported, and renewed or removed."""

import functools
import shutil
from pathlib import Path

import pytest

from kernelopt.bot.discovery import changes
from kernelopt.engine import optimize
from kernelopt.engine.backends.handwritten.edits import guards, removal
from kernelopt.engine.backends.handwritten.helion import pins
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.config import Config, command_target
from kernelopt.engine.core.types import Job
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

pytestmark = pytest.mark.usefixtures("no_gpu")

RELEASED = Path(__file__).parents[1] / "released" / "edits"
EDITED = {file.name: file.read_text() for file in RELEASED.glob("*.py")}
UNEDITED = {name: (RELEASED / "unedited" / name).read_text() for name in EDITED}
BENCH = """\
import torch, setting, tiled, sibling, pinned
setting.double(torch.randn(1024))
tiled.square(torch.randn(2, 600))
sibling.halve(torch.randn(2, 64))
pinned.add_one(torch.randn(64))
"""


@pytest.mark.parametrize("name", ["setting.py", "tiled.py", "sibling.py", "pinned.py"])
def test_removing_one_gives_the_authors_file_back(name):
    assert len(guards.find(name, EDITED[name])) == 1
    assert removal.remove(EDITED[name], [0]) == UNEDITED[name]


def test_a_new_pin_does_not_meet_the_old_helper_that_a_person_left_behind():
    head, _, rest = EDITED["pinned.py"].partition("@_kernelopt_pin")
    left = head + rest[rest.index("@helion.kernel") :]
    pin = pins.Pin("add_one", "()", None, "1.4.0", "3.6.0", {})
    assert pins.apply(left, [pin]) == pins.apply(UNEDITED["pinned.py"], [pin])


def test_check_reports_and_removes_them_with_no_command_and_not_their_gpu(tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    for name, text in EDITED.items():
        elsewhere = text.replace("  None,", '  "NVIDIA H200",').replace(
            "gpu=None", 'gpu="NVIDIA L4"'
        )
        (repo / name).write_text(elsewhere)

    code, found = kernelopt("check", "--repo", repo, "--refresh", "--out", tmp_path / "run")

    assert code == 1
    assert {target["name"]: target["status"] for target in found["targets"]} == {
        "pinned.py:add_one": "stale",
        "setting.py:double_kernel": "stale",
        "sibling.py:halve_kernel": "stale",
        "tiled.py:square_kernel": "stale",
    }
    patch = RunDirectory(tmp_path / "run").read_patch()
    assert patch == {name: text.encode() for name, text in UNEDITED.items()}
    assert prune.is_removal(lambda path: (repo / path).read_bytes(), patch)


def test_a_pull_request_removes_the_edit_that_it_makes_wrong_and_names_the_others(tmp_path):
    def change(text):
        return text.replace("x * 2", "x / tl.max(tl.abs(x), 0)")

    repo = LocalRepo(tmp_path / "repo")
    _, head = repo.change(EDITED, {"setting.py": change(EDITED["setting.py"])})

    code, result = kernelopt("pr", "--repo", repo.path, "--base", "main", "--no-compare")

    [retired] = result["retired"]
    assert (code, retired["file"]) == (0, "setting.py") and "stale" in retired["reason"]
    assert sum("is stale" in note for note in result["notes"]) == 3
    branch = repo.repository.resolve(result["branch"])
    before, after = (functools.partial(repo.repository.read, sha) for sha in (head, branch))
    assert after("setting.py").decode() == change(UNEDITED["setting.py"])
    assert prune.is_removal(before, {name: after(name) for name in EDITED})


def test_any_change_to_its_file_reaches_one(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    commits = repo.change(EDITED, {"tiled.py": EDITED["tiled.py"] + "LIMIT = 1\n"})
    [target] = changes.find_targets(repo.repository, *commits, Config())
    assert target.name == "tiled.py:square_kernel"


@pytest.mark.slow
def test_they_meet_the_gates_again_but_for_a_sibling(tmp_path):
    """Nothing tells whether a sibling's original has changed since."""
    root = shutil.copytree(RELEASED, tmp_path / "repo", ignore=shutil.ignore_patterns("unedited"))
    (root / "bench.py").write_text(BENCH)
    directory = RunDirectory(tmp_path / "run")

    job = Job(str(root), (command_target("python bench.py"),))
    result = optimize.run(job, directory, lambda _: None)

    assert len(result.retired) == 4
    for target in result.targets:
        assert [gate.status for gate in target.gates] == ["passed"] * 3 + ["not-run"], target
    journal = Journal(directory.journal)
    trials = [trial for t in result.targets for trial in journal.trials_of(t.name).values()]
    assert {t.description for t in trials if t.proposer == "earlier" and not t.verdict} == {
        "BLOCK 512, num_warps 2, as before",
        "BLOCK 512, TILES 2, num_warps 2, as before",
    }
    assert "block_sizes=[32], num_warps=2" in result.targets[-1].reason

"""`kernelopt pr` around the engine. A win needs a GPU, so a stand-in reports one."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from kernelopt.cli import pr
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import CaseTiming, Result, TargetResult
from kernelopt.engine.store.rundir import patch_sha256
from tests.support.local_repo import CONFIG, FACTORY, KERNELBENCH, LocalRepo

LISTS_NET = "targets:\n  - model: net.py:build\n"


class StandIn:
    def __init__(self, outcome="improved"):
        self.outcome = outcome
        self.job = None

    def __call__(self, job, directory, progress):
        self.job = job
        patch = {
            target.path: Path(job.root, target.path).read_bytes() + b"# activated\n"
            for target in job.targets
        }
        cases = (CaseTiming("4x8", 2.0, 1.0, 2.0, 1.9, 2.1, 0.01),)
        targets = [
            TargetResult(t.name, t.path, t.kind, self.outcome, "", cases=cases) for t in job.targets
        ]
        result = Result(tuple(targets), head_sha=job.head_sha, patch_sha256=patch_sha256(patch))
        directory.write_patch(patch)
        directory.write_result(result)
        return result


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return LocalRepo(tmp_path / "repo")


def run(repo, *flags, engine=None, base=("--base", "main")):
    parser = argparse.ArgumentParser()
    pr.configure(parser)
    arguments = parser.parse_args(["--repo", str(repo.path), *base, *flags])
    with mock.patch.object(pr.optimize, "run", engine or StandIn()):
        return pr.run(arguments)


def test_a_win_becomes_a_branch_and_the_users_work_is_untouched(repo, capsys):
    _, head = repo.change({}, {"m.py": KERNELBENCH})
    repo.write({"m.py": "staged"})
    repo.git("add", "m.py")
    repo.write({"m.py": "edited", "new.py": "untracked"})
    status = repo.git("status", "--porcelain=v2", "--branch", "--ignored")

    assert run(repo, "--json") == 0

    output = json.loads(capsys.readouterr().out)
    assert (output["schema"], output["branch"]) == (1, "kernelopt/feature")
    assert Path(output["run_directory"], "result.json").is_file()
    assert repo.git("rev-parse", "kernelopt/feature~") == head
    assert repo.git("show", "kernelopt/feature:m.py") == KERNELBENCH + "# activated"
    assert repo.git("status", "--porcelain=v2", "--branch", "--ignored") == status
    assert (repo.path / "m.py").read_text() == "edited"


@pytest.mark.parametrize("outcome", ["kept", "unmeasured"])
def test_no_win_no_branch(repo, outcome):
    repo.change({}, {"m.py": KERNELBENCH})
    assert run(repo, engine=StandIn(outcome)) == 0
    assert repo.git("branch", "--list", "kernelopt/*") == ""


def test_the_branch_is_named_after_the_head(repo):
    _, head = repo.change({}, {"m.py": KERNELBENCH})
    repo.git("update-ref", "refs/remotes/origin/fix/#1", head)
    for ref in ("origin/fix/#1", head):
        run(repo, "--head", ref)
    branches = repo.git("branch", "--list", "kernelopt/*").split()
    assert set(branches) == {f"kernelopt/{head[:12]}", "kernelopt/fix/#1"}


def test_a_second_run_replaces_our_commit(repo):
    repo.change({}, {"m.py": KERNELBENCH})
    run(repo)
    head = repo.commit({"m.py": KERNELBENCH + "n = 1\n"})
    run(repo)
    assert repo.git("rev-parse", "kernelopt/feature~") == head


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (("commit", "--allow-empty", "-m", "Mine"), "not kernelopt's"),
        (("commit", "--amend", "-m", "Mine"), "not kernelopt's"),
        (("status",), "checked out"),
    ],
)
def test_a_branch_that_a_person_works_on_is_left_alone(repo, action, words):
    repo.change({}, {"m.py": KERNELBENCH})
    run(repo)
    repo.git("switch", "kernelopt/feature")
    repo.git(*action)
    tip = repo.git("rev-parse", "HEAD")
    with pytest.raises(CouldNotRun, match=f"{words}.*patch.diff"):
        run(repo, "--head", "feature")
    assert repo.git("rev-parse", "kernelopt/feature") == tip


def test_the_base_sets_the_rules_the_head_may_add_targets_and_flags_win(repo, capsys):
    before = {CONFIG: "budget: 1m\nmin-speedup: 1.2\n", "net.py": FACTORY}
    repo.change(before, {CONFIG: "budget: 9h\n" + LISTS_NET})
    run(repo, "--min-speedup", "1.5", engine=(engine := StandIn()))
    assert [target.name for target in engine.job.targets] == ["net.py:build"]
    assert (engine.job.settings.budget_s, engine.job.settings.min_speedup) == (60, 1.5)
    assert engine.job.reproduce.endswith("--min-speedup 1.5")
    assert "The head changes the config" in capsys.readouterr().err


def test_the_heads_config_counts_when_the_base_has_none(repo):
    repo.change({}, {".github/kernelopt.yaml": "budget: 5s\n" + LISTS_NET, "net.py": FACTORY})
    run(repo, engine=(engine := StandIn()))
    assert [target.factory for target in engine.job.targets] == ["build"]
    assert engine.job.settings.budget_s == 5


def test_a_relative_interpreter_keeps_its_own_path(repo, tmp_path, monkeypatch):
    repo.change({}, {"m.py": KERNELBENCH})
    (tmp_path / "python").symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    run(repo, "--python", "./python", engine=(engine := StandIn()))
    assert engine.job.host.python == str(tmp_path / "python")


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({}, ["--head", "nope"], "unknown ref 'nope'"),
        ({}, ["--budget", "soon"], "--budget: 'soon' is not a duration"),
        ({}, ["--python", "no-such-python"], "--python: no-such-python"),
        ({}, ["--out", "."], "is not empty"),
        ({}, ["--out", "m.py"], "as a folder for --out"),
        ({CONFIG: "\nbudgte: 1m"}, ["--list"], "kernelopt.yml:2: unknown key 'budgte'.*'budget'"),
        ({CONFIG: LISTS_NET}, ["--list"], "names net.py, which the head does not have"),
    ],
)
def test_bad_input_is_refused_before_the_search(repo, monkeypatch, files, flags, words):
    repo.change({}, {"m.py": KERNELBENCH, **files})
    monkeypatch.chdir(repo.path)
    with pytest.raises(BadInput, match=words):
        run(repo, *flags, engine=(engine := StandIn()))
    assert engine.job is None


def test_list_needs_no_package_but_yaml(repo):
    repo.change({}, {"m.py": KERNELBENCH, "net.py": FACTORY})
    absent = ["torch", "triton", "numpy", "github", "docker", "flask", "dbos"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from kernelopt.cli import main
sys.exit(main(["pr", "--base", "main", "--list", "--json"]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=repo.path)
    model, net = json.loads(output)["targets"]
    assert model == {"name": "m.py", "path": "m.py", "kind": "model"}
    assert net["outcome"] == "skipped" and "model: net.py:build" in net["reason"]


def pausing(job, directory, progress):
    directory.write_job(job)
    return StandIn("paused")(job, directory, progress)


@pytest.mark.parametrize(
    "flags, host",
    [
        ((), ("docker", "ours", "/opt/python")),
        (("--python", "/opt/newer"), ("docker", "ours", "/opt/newer")),
        (("--sandbox", "bubblewrap"), ("bubblewrap", None, None)),
    ],
)
def test_a_resumed_run_stays_in_its_sandbox_unless_another_is_named(repo, tmp_path, flags, host):
    repo.change({}, {"m.py": KERNELBENCH})
    out = str(tmp_path / "run")
    run(repo, "--image", "ours", "--python", "/opt/python", "--out", out, engine=pausing)
    run(repo, "--resume", out, *flags, engine=(engine := StandIn()), base=())
    assert (engine.job.host.sandbox, engine.job.host.image, engine.job.host.python) == host


def test_a_paused_run_is_resumed_with_its_own_settings_on_its_own_commit(repo, tmp_path):
    repo.change({}, {"m.py": KERNELBENCH})
    out = str(tmp_path / "run")
    assert run(repo, "--llm", "small", "--exchange", "--out", out, engine=pausing) == 0
    assert not repo.git("branch", "--list", "kernelopt/*")
    with pytest.raises(BadInput, match="is a run on commit"):
        run(repo, "--resume", out, "--head", "main")
    with pytest.raises(BadInput, match="give --base"):
        run(repo, base=())
    run(repo, "--resume", out, engine=pausing)
    run(repo, "--resume", out, engine=(engine := StandIn()), base=())
    assert [target.name for target in engine.job.targets] == ["m.py"]
    assert engine.job.settings.llm == "small" and engine.job.settings.agents.exchange
    assert repo.git("branch", "--list", "kernelopt/*")

"""`kernelopt publish`, on a run directory that knows only the commit that it measured."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from kernelopt import cli
from kernelopt.engine import report
from kernelopt.engine.store.rundir import RunDirectory
from tests.support import recorded, standin
from tests.support.project import BOT


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def publish(project, run, monkeypatch, capsys):
    for name, value in project.bot_environment().items():
        monkeypatch.setenv(name, value)

    def publish(*flags):
        exit_code = cli.main(["publish", str(run.path), *flags])
        return exit_code, "".join(capsys.readouterr())

    return publish


def test_opens_one_stacked_pull_request_on_gitea_without_torch(on_gitea, run):
    number = on_gitea.propose()
    head = on_gitea.tip("topic")
    standin.write_run(run, head)
    code = "import sys; sys.modules['torch'] = None; import kernelopt.__main__"
    environment = os.environ | on_gitea.bot_environment()
    tips = set()

    for _ in range(2):
        command = [sys.executable, "-c", code, "publish", run.path]
        printed = subprocess.check_output(command, env=environment, text=True)
        tips.add(on_gitea.tip(f"kernelopt/pr-{number}"))

    [follow_up] = on_gitea.follow_ups(number)
    assert follow_up["base"]["ref"] == "topic"
    assert follow_up["html_url"] in printed
    assert report.render(run.read_result()) in follow_up["body"]
    assert on_gitea.patch_on(follow_up["head"]["ref"]) == (head, recorded.patch())
    assert len(tips) == 1
    [comment] = on_gitea.bot_comments(number)
    assert f"#{follow_up['number']}" in comment


def test_refuses_a_run_of_an_earlier_head(project, run, publish):
    number = project.propose()
    standin.write_run(run, project.tip("topic"))
    newer = project.push("topic")

    assert publish()[0] == 2
    exit_code, said = publish("--pr", str(number))

    assert exit_code == 2
    assert newer[:12] in said
    assert not project.follow_ups(number)


def test_asks_which_of_two_pull_requests_is_meant(project, fake, run, publish):
    project.propose()
    head = project.tip("topic")
    repo = fake.repositories[project.repository]
    (repo.folder / "refs/heads/twin").write_text(head)
    second = project.open_pull("twin")
    standin.write_run(run, head)

    exit_code, said = publish()

    assert (exit_code, "--pr" in said) == (2, True)
    assert publish("--pr", str(second))[0] == 0
    assert project.follow_ups(second)


def test_refuses_a_patch_that_was_edited(project, run, publish):
    number = project.propose()
    standin.write_run(run, project.tip("topic"))
    (run.path / "patch" / next(iter(recorded.patch()))).write_text("edited")

    exit_code, said = publish()

    assert (exit_code, "changed after it was verified" in said) == (2, True)
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_refuses_a_patch_that_missed_a_gate(project, run, publish):
    number = project.propose()
    result = recorded.result()
    targets = tuple(replace(target, gates=target.gates[:-1]) for target in result.targets)
    standin.write_run(run, project.tip("topic"), replace(result, targets=targets))

    exit_code, said = publish()

    assert (exit_code, "four gates" in said) == (2, True)
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_refuses_a_patch_that_only_older_gates_passed(project, run, publish):
    number = project.propose()
    standin.write_run(run, project.tip("topic"), replace(recorded.result(), gates_version=1))

    exit_code, said = publish()

    assert (exit_code, "--resume" in said) == (2, True)
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_after_a_refused_push_the_comment_has_the_patch(project, repo, run, publish):
    number = project.propose()
    standin.write_run(run, project.tip("topic"))
    repo.refuse_pushes("GH013")

    exit_code, said = publish()

    assert (exit_code, "GH013" in said) == (3, True)
    assert "GH013" in project.sticky(number) and "```diff" in project.sticky(number)


def test_publishes_nothing_that_was_not_measured(project, fake, run, publish):
    project.propose()
    standin.write_run(run, project.tip("topic"), standin.without_a_gain("unmeasured"))

    exit_code, said = publish()

    assert (exit_code, "nothing is published" in said) == (0, True)
    assert not fake.requests


@pytest.mark.parametrize(
    ("variable", "value", "exit_code", "cause"),
    [
        ("GITHUB_TOKEN", "", 2, "set GITHUB_TOKEN"),
        ("GITHUB_TOKEN", "two words", 2, "holds a space"),
        ("GITHUB_TOKEN", "revoked", 3, "Bad credentials"),
        ("GITHUB_REPOSITORY", "models", 2, "OWNER/NAME"),
        ("GITHUB_API_URL", "127.0.0.1", 2, "http or https"),
        ("KERNELOPT_APP_ID", "1", 2, "KERNELOPT_APP_KEY_FILE"),
    ],
)
def test_names_the_setting_that_is_wrong(
    run, publish, monkeypatch, variable, value, exit_code, cause
):
    standin.write_run(run, "0" * 40)
    monkeypatch.setenv(variable, value)

    status, said = publish()

    assert (status, cause in said) == (exit_code, True), said


def test_the_token_is_in_no_file_and_no_command_line(project, bot, tmp_path, monkeypatch):
    number = project.propose()
    event = project.pull_event(number)
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "storage" / "commands.log"))

    bot.handle("pull_request", event)

    files = [path for path in (tmp_path / "storage").rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in files)
    assert b"git push" in written
    assert project.forge.tokens[BOT].encode() not in written
    assert b"Authorization" not in written

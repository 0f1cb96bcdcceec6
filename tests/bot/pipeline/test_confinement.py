"""The sandbox as the bot's users meet it, and secrets in what the bot says."""

import json
from pathlib import Path

import pytest

from kernelopt.bot.pipeline import confinement
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import DataFolder, Host
from kernelopt.engine.processes import sandbox
from kernelopt.engine.store.rundir import RunDirectory
from tests.support import recorded, standin
from tests.support.project import BOT, READER
from tests.support.refresh import weekly, with_replacements
from tests.support.standin import behaves


@pytest.fixture
def machine_has(bot, monkeypatch):
    """The stand-in engine starts no worker, so only what `auto` finds matters."""

    def machine_has(kind):
        def resolve(_):
            if kind is None:
                raise CouldNotRun("no sandbox works here: install bubblewrap")
            return kind

        bot.host = Host(sandbox="auto")
        monkeypatch.setattr(sandbox, "resolve", resolve)

    return machine_has


def test_with_no_sandbox_only_what_has_code_to_run_is_refused(project, bot, machine_has):
    machine_has(None)
    project.push("docs", {"README.md": "More"}, new=True)
    docs, model = project.open_pull("docs"), project.propose()
    assert (bot.sees(docs).exit_code, project.sticky(docs), weekly(bot).exit_code) == (0, "", 0)

    with pytest.raises(CouldNotRun):
        bot.sees(model)
    assert "install bubblewrap" in project.sticky(model)
    assert "install bubblewrap" in bot.step(3).summary

    with pytest.raises(CouldNotRun):
        weekly(with_replacements(bot))
    assert "install bubblewrap" in bot.step(3).summary
    assert not bot.jobs


@pytest.mark.parametrize("kind", ["landlock", "none", None])
def test_a_fork_needs_more_than_landlock(project, bot, machine_has, kind):
    machine_has(kind)
    number = project.propose(by=READER)

    bot.is_told(number, f"/kernelopt {project.pull(number)['head']['sha']}")

    assert confinement.FORK_NEEDS_SANDBOX in project.bot_comments(number)[0]
    assert not bot.jobs


def test_a_fork_never_sees_the_data_folders(project, bot, machine_has):
    machine_has("bubblewrap")
    bot.host = Host(sandbox="auto", data=(DataFolder("/srv/data", "data"),))
    number = project.propose(by=READER)

    bot.is_told(number, f"/kernelopt {project.pull(number)['head']['sha']}")

    assert [(job.host.data, job.host.withheld) for job in bot.jobs] == [((), ("/srv/data",))]


def test_a_branch_of_the_repository_sees_the_data_folders(project, bot, machine_has):
    machine_has("bubblewrap")
    bot.host = Host(sandbox="auto", data=(DataFolder("/srv/data", "data"),))
    bot.sees(project.propose())
    assert [job.host.data for job in bot.jobs] == [bot.host.data]


@pytest.mark.parametrize("kind", ["landlock", "none", "bubblewrap"])
def test_the_report_says_how_a_model_that_failed_was_confined(project, bot, machine_has, kind):
    def engine(job, directory, _):
        failed = standin.without_a_gain("failed")
        standin.write_run(directory, job.head_sha, type(failed)(failed.targets))

    machine_has(kind)
    number, bot.engine = project.propose(), engine

    step = bot.sees(number)

    uploaded = Path(step.outputs["run-directory"], "report.md").read_text()
    for text in (project.sticky(number), step.summary, uploaded):
        assert ("not sandboxed" in text) == (kind == "none")
        assert ("Landlock" in text) == (kind == "landlock")


def test_secrets_are_neither_posted_nor_uploaded(project, fake, bot, repo):
    secrets = [fake.tokens[BOT], "ghp_" + "a1B2" * 9]
    said = "\n".join(["KeyError", *secrets])

    def engine(job, directory, progress):
        standin.engine(job, directory, progress)
        directory.journal.write_text(json.dumps({"reason": said}) + "\n")
        (directory.path / "worker.log").write_text(said)

    number, bot.engine = project.propose(files=behaves("failed", said)), engine

    step = bot.sees(number)

    directory = RunDirectory(Path(step.outputs["run-directory"]))
    files = [file.read_text() for file in directory.path.iterdir()]
    for text in (project.sticky(number), json.dumps(repo.checks), step.summary, *files):
        assert not any(secret in text for secret in secrets)
    assert json.loads(directory.journal.read_text())["reason"].startswith("KeyError\n")
    assert "KeyError" in project.sticky(number)


def test_a_hook_that_echoes_the_token_does_not_get_it_posted(project, fake, bot, repo):
    number = project.propose()
    repo.refuse_pushes(f"who is {fake.tokens[BOT]}?")

    step = bot.sees(number)

    for text in (project.sticky(number), step.summary):
        assert "who is [redacted]?" in text
    assert RunDirectory(Path(step.outputs["run-directory"])).read_patch() == recorded.patch()

"""`/kernelopt`, forks, and starting a run by hand."""

from pathlib import Path

import pytest

from kernelopt.bot import commands
from kernelopt.bot.commands import Command
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.processes import sandbox
from tests.support import openapi, recorded
from tests.support.project import READER, Project
from tests.support.standin import behaves

SHA = "ab12" * 10
OTHER_MODEL = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\n"


@pytest.mark.parametrize(
    ("comment", "command"),
    [
        ("/kernelopt", Command("run")),
        ("/kernelopt \r\nThanks!", Command("run")),
        ("/kernelopt `a.py` 'b c.py'", Command("run", paths=("a.py", "b c.py"))),
        (f"/kernelopt {SHA.upper()} a.py", Command("run", SHA, ("a.py",))),
        (f"/kernelopt {SHA[:12]}", Command("run", paths=(SHA[:12],))),
        ("/kernelopt compete", Command("run", competes=True)),
        (f"/kernelopt compete {SHA} a.py", Command("run", SHA, ("a.py",), competes=True)),
        (f"/kernelopt {SHA} compete", Command("run", SHA, competes=True)),
        ("/kernelopt compete/", Command("run", paths=("compete/",))),
        ("/kernelopt compete cancel", Command("malformed")),
        ("/kernelopt cancel", Command("cancel")),
        ("/kernelopt cancel now", Command("malformed")),
        ("/kernelopt it's broken", Command("malformed")),
        ("/kernelopt " + "a " * 5000, Command("malformed")),
        ("> /kernelopt", None),
        ("Try\n/kernelopt", None),
        ("/kerneloptimizer", None),
        ("", None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_parsing(comment, command):
    assert commands.parse(comment) == command


@pytest.fixture
def sandboxed(monkeypatch):
    # The stand-in engine starts no worker, so only the answer matters.
    monkeypatch.setattr(sandbox, "resolve", lambda _: "bubblewrap")


def test_help_is_answered_once_however_often_it_is_delivered(project, bot):
    number = project.propose()
    comment = project.comment(number, "/kernelopt help")

    for _ in range(2):
        bot.handle("issue_comment", project.comment_event(number, comment))

    [reply] = project.bot_comments(number)
    assert commands.HELP in reply
    assert (project.reactions(comment), bot.jobs) == (["+1"], [])


def test_status_before_during_and_after_a_run(project, bot):
    number = project.propose()

    bot.is_told(number, "/kernelopt status")
    bot.meanwhile = lambda: bot.is_told(number, "/kernelopt status")
    bot.sees(number)
    bot.is_told(number, "/kernelopt status")

    before, _sticky, during, after = project.bot_comments(number)
    assert "No run has started" in before
    assert "Running" in during
    assert f"#{project.follow_ups(number)[0]['number']}" in after


def test_compete_holds_for_one_run(project, bot):
    number = project.propose()

    bot.is_told(number, "/kernelopt compete")
    bot.is_told(number, "/kernelopt")

    assert [job.settings.library_calls for job in bot.jobs] == ["compete", "keep"]
    assert bot.jobs[0].reproduce.endswith("--library-calls compete")


def test_the_reaction_comes_before_the_run(project, bot):
    number = project.propose()
    comment, seen = project.comment(number, "/kernelopt"), []
    bot.meanwhile = lambda: seen.extend(project.reactions(comment))

    bot.handle("issue_comment", project.comment_event(number, comment))

    assert seen == ["eyes"]


def test_a_writer_cancels_the_run_in_flight_but_not_the_next(project, bot):
    number = project.propose(files=behaves("hang"))
    bot.meanwhile = lambda: project.comment(number, "/kernelopt cancel")

    bot.is_told(number, "/kernelopt")
    assert "Cancelled" in project.sticky(number)

    project.push("topic", behaves("win"))
    bot.sees(number, "synchronize")
    assert project.follow_ups(number)


def test_cancel_also_stops_a_run_that_waits(project, bot):
    number = project.propose()
    waiting = project.comment_event(number, project.comment(number, "/kernelopt"))
    bot.is_told(number, "/kernelopt cancel")

    bot.handle("issue_comment", waiting)

    assert not bot.jobs


def test_a_reader_cannot_cancel(project, bot):
    number = project.propose()
    bot.meanwhile = lambda: project.comment(number, "/kernelopt cancel", by=READER)

    bot.is_told(number, "/kernelopt")

    assert project.follow_ups(number)


def test_paths_choose_the_models_and_keep_those_on_offer(fake, bot, tmp_path):
    project = bot.project = Project(fake, tmp_path).start({"other.py": OTHER_MODEL})
    number = project.propose()
    recorded_paths = {target.path for target in recorded.result().targets}

    for _ in range(2):
        bot.is_told(number, "/kernelopt other.py")

    first, second = ({target.path for target in job.targets} for job in bot.jobs)
    assert (first, second) == ({"other.py"}, {"other.py", *recorded_paths})


def test_an_unknown_path_is_named_in_a_reply(project, bot):
    number = project.propose()

    bot.is_told(number, "/kernelopt ../missing.py")

    [reply] = project.bot_comments(number)
    assert "../missing.py" in reply
    assert not bot.jobs


def test_a_fork_never_runs_by_itself(project, bot, sandboxed):
    number = project.propose(by=READER)

    bot.sees(number)

    assert (bot.jobs, project.bot_comments(number)) == ([], [])


def test_a_push_after_the_approval_of_a_fork_is_not_run(project, fake, bot, sandboxed):
    number = project.propose(by=READER)
    approval = project.comment(number, f"/kernelopt {project.pull(number)['head']['sha']}")
    newer = project.push("topic", by=READER)

    bot.handle("issue_comment", project.comment_event(number, approval))

    [reply] = project.bot_comments(number)
    assert newer in reply
    assert not bot.jobs


def test_caches_last_for_a_repository_and_are_not_shared(project, fake, bot, sandboxed, tmp_path):
    own, fork = project.propose("own"), project.propose(by=READER)
    bot.sees(own)
    bot.is_told(own, "/kernelopt")
    bot.is_told(fork, f"/kernelopt {project.pull(fork)['head']['sha']}")
    bot.project = Project(fake, tmp_path).start()
    bot.sees(bot.project.propose())

    first, again, forks, others = (Path(job.host.cache) for job in bot.jobs)
    assert first == again
    assert len({first, forks, others}) == 3
    assert (first.exists(), forks.exists()) == (True, False)


def test_a_dispatch_runs_the_pull_request_that_it_names(project, bot):
    number = project.propose()
    payload = openapi.payloads("workflow_dispatch")[0]
    payload["repository"]["full_name"] = project.repository

    step = bot.handle("workflow_dispatch", payload | {"inputs": {"pull-request": f"#{number}"}})

    assert step.outputs["outcome"] == "improved"
    for wrong, cause in (("main", "must be a pull request's number"), ("99", "no pull request 99")):
        with pytest.raises(BadInput, match=cause):
            bot.handle("workflow_dispatch", payload | {"inputs": {"pull-request": wrong}})

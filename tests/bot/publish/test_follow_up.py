"""However publishing fails, the report and the patch reach the user, with the cause."""

import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine import report
from kernelopt.engine.store.rundir import RunDirectory, patch_sha256
from tests.support import recorded, standin
from tests.support.bot import Bot
from tests.support.project import WRITER, git
from tests.support.refresh import weekly, with_replacements

PRIMARY = "API rate limit exceeded for installation ID 7."
SECONDARY = "You have exceeded a secondary rate limit."


@pytest.fixture
def waits(monkeypatch):
    """The bot's waits for GitHub, which take no time."""
    waits = []
    clock = type("Clock", (), {"sleep": waits.append, "time": time.time})
    monkeypatch.setattr("kernelopt.bot.github.api.time", clock)
    return waits


def apply_patch_in(text, project, branch="topic"):
    """The files that `git apply` writes, given the diff that a reader would copy."""
    diff = re.search(r"(?ms)^(`{3,})diff\n(.*?)^\1$", text)[2]
    git(project.clone, "fetch", "--quiet", project.url(), branch)
    git(project.clone, "checkout", "--quiet", "--force", "--detach", "FETCH_HEAD")
    subprocess.run(
        ["git", "-C", project.clone, "apply", "--index"], input=diff.encode(), check=True
    )
    paths = git(project.clone, "diff", "--cached", "--name-only", "--diff-filter=d").splitlines()
    return {path: (project.clone / path).read_bytes() for path in paths}


def assert_delivered(project, step, cause, *comments):
    for text in (step.summary, *comments):
        assert cause in text
        assert report.render_headline(recorded.result()) in text
        assert apply_patch_in(text, project) == recorded.patch()
    assert step.outputs["outcome"] == "improved"
    assert RunDirectory(Path(step.outputs["run-directory"])).read_patch() == recorded.patch()


def test_on_gitea_a_protected_branch_refuses_the_push(on_gitea, tmp_path):
    number = on_gitea.propose()
    rules = f"/repos/{on_gitea.repository}/branch_protections"
    on_gitea.forge.call(WRITER, "POST", rules, rule_name="kernelopt/*", enable_push=False)

    step = Bot(on_gitea, tmp_path).sees(number)

    assert_delivered(on_gitea, step, "protected branch", on_gitea.sticky(number))
    assert step.exit_code == 0


def test_a_refused_push_outdates_the_follow_up_and_works_later_without_measuring(
    project, bot, repo
):
    number = project.propose()
    bot.sees(number)
    project.push("topic")
    event, hook = project.pull_event(number), repo.refuse_pushes("GH013: rule violations")

    step = bot.handle("pull_request", event)

    check = list(repo.checks.values())[-1]
    assert_delivered(project, step, "GH013", project.sticky(number), check["output"]["summary"])
    assert "Do not merge" in project.follow_ups(number)[0]["body"]

    hook.unlink()
    assert bot.handle("pull_request", event).outputs["follow-up"]
    assert len(bot.jobs) == 2


def test_a_branch_named_kernelopt_is_named_as_the_cause(project, bot):
    number = project.propose()
    project.push("kernelopt", new=True)

    step = bot.sees(number)

    assert_delivered(project, step, "while one is named kernelopt", project.sticky(number))


@pytest.mark.parametrize(
    ("failing", "status", "exit_code"),
    [
        ("POST .*/pulls$", 503, 3),
        ("POST .*/pulls$", 422, 0),
        (r"GET .*/pulls/\d+$", 500, 3),
        ("receive-pack", 503, 3),
    ],
)
def test_an_error_at_any_step(project, fake, bot, failing, status, exit_code):
    number = project.propose()
    bot.meanwhile = lambda: fake.fail(failing, status, times=99)

    step = bot.sees(number)

    assert_delivered(project, step, str(status), project.sticky(number))
    assert step.exit_code == exit_code


def test_with_a_token_that_only_reads_the_job_has_it_all(project, fake, bot):
    number = project.propose()
    fake.fail("(POST|PATCH) /repos|receive-pack", 403, "Resource not accessible", times=99)

    step = bot.sees(number)

    assert_delivered(project, step, "Resource not accessible")
    assert step.exit_code == 3


def test_a_patch_too_long_for_a_comment_is_in_the_summary(project, bot, repo):
    patch = {**recorded.patch(), "long.py": b"pass\n" * 20_000}

    def engine(job, directory, _):
        directory.write_patch(patch)
        changes = {"head_sha": job.head_sha, "patch_sha256": patch_sha256(patch)}
        directory.write_result(replace(recorded.result(), **changes))

    number, bot.engine = project.propose(), engine
    bot.environment["GITHUB_RUN_ID"] = "77"
    repo.refuse_pushes("no")

    step = bot.sees(number)

    assert apply_patch_in(step.summary, project) == patch
    assert "too long" in project.sticky(number) and "/actions/runs/77" in project.sticky(number)


@pytest.mark.parametrize(
    ("failing", "status", "message", "headers", "expected"),
    [
        ("POST .*/pulls$", 403, SECONDARY, {"Retry-After": "7"}, [7, 14, 28, 56, 112]),
        ("PATCH .*/comments", 429, "Too many requests", {}, [60, 120, 240]),
        ("PATCH .*/check-runs", 403, SECONDARY, {}, [60]),
        ("receive-pack", 429, "Too many requests", {}, [60]),
        ("GET /repos", 403, PRIMARY, {"X-RateLimit-Remaining": "0"}, [3500]),
    ],
)
def test_a_rate_limit_is_waited_out(
    project, fake, bot, repo, waits, failing, status, message, headers, expected
):
    def engine(*arguments):
        standin.engine(*arguments)
        reset = {"X-RateLimit-Reset": str(int(time.time()) + 3499)}
        fake.fail(failing, status, message, headers | reset, times=len(expected))

    number, bot.engine = project.propose(), engine

    step = bot.sees(number)

    assert waits == pytest.approx(expected, rel=0.01)
    [follow_up] = project.follow_ups(number)
    assert (step.exit_code, step.outputs["follow-up"]) == (0, follow_up["html_url"])
    assert project.patch_on(follow_up["head"]["ref"])[1] == recorded.patch()
    assert f"#{follow_up['number']}" in project.sticky(number)
    assert [check["conclusion"] for check in repo.checks.values()] == ["success"]


def test_a_job_that_is_ended_while_it_waits_has_shown_its_result(project, fake, bot, monkeypatch):
    def sleep(_):
        before_the_end.append(bot.step(None))
        raise KeyboardInterrupt

    number, before_the_end = project.propose(), []
    monkeypatch.setattr("kernelopt.bot.github.api.time", type("Clock", (), {"sleep": sleep}))
    fake.fail("POST .*/pulls$", 429)

    with pytest.raises(KeyboardInterrupt):
        bot.sees(number)

    assert_delivered(project, *before_the_end, "was stopped", project.sticky(number))


def test_a_rate_limit_does_not_leave_a_failed_run_as_running(project, fake, bot, waits):
    def break_off():
        fake.fail("/repos", 429, times=2)
        raise OSError("No space left on device")

    number, bot.meanwhile = project.propose(), break_off

    with pytest.raises(OSError, match="No space"):
        bot.sees(number)

    assert "No space" in project.sticky(number) and "No space" in bot.step(3).summary


def test_a_refresh_that_cannot_be_pushed_is_in_the_summary(project, bot, repo):
    with_replacements(bot)
    repo.refuse_pushes("GH013: rule violations")

    step = weekly(bot)

    assert (step.exit_code, step.outputs["outcome"], "GH013" in step.summary) == (3, "stale", True)
    assert apply_patch_in(step.summary, project, "main") == recorded.source()
    assert RunDirectory(Path(step.outputs["run-directory"])).read_patch()

"""When the bot runs, and what becomes of its follow-up."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.bot.publish import markers
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.store.rundir import RunDirectory
from tests.support import recorded
from tests.support.fake_repository import user
from tests.support.project import READER
from tests.support.standin import behaves

CONFIG = ".github/kernelopt.yml"


@pytest.fixture
def number(project, bot):
    """A pull request that has its follow-up."""
    number = project.propose()
    bot.sees(number)
    return number


@pytest.fixture
def push(project, bot, number):
    def push(files=None):
        project.push("topic", files)
        return bot.sees(number, "synchronize")

    return push


def states(project, number):
    return [pull["state"] for pull in project.follow_ups(number)]


def configure(project, text):
    project.push("main", {CONFIG: text})


def test_a_win_gives_a_follow_up_a_check_a_summary_and_outputs(project, bot, repo):
    number = project.propose()

    step = bot.sees(number)

    [follow_up] = project.follow_ups(number)
    [check] = repo.checks.values()
    assert (check["head_sha"], check["conclusion"]) == (project.tip("topic"), "success")
    assert (step.exit_code, step.outputs["outcome"]) == (0, "improved")
    assert step.outputs["follow-up"] == follow_up["html_url"]
    assert step.summary.strip() == check["output"]["summary"].strip()
    assert "not sandboxed" in follow_up["body"]


def test_the_same_commit_is_not_measured_twice(bot, number):
    assert bot.sees(number, "ready_for_review").outputs == {"outcome": "none"}
    assert len(bot.jobs) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"draft": True},
        {"user": user("dependabot[bot]")},
        {"labels": [{"name": "kernelopt-skip"}]},
    ],
)
def test_is_silent_on_drafts_bots_and_the_skip_label_until_asked(project, bot, repo, fields):
    number = project.propose()
    repo.pull(number).update(fields)

    bot.sees(number)
    assert (bot.jobs, repo.created_comments, repo.checks) == ([], [], {})

    bot.is_told(number, "/kernelopt")
    assert states(project, number) == ["open"]


def test_is_silent_when_no_model_changed_and_on_its_own_branches(project, bot, repo, number):
    project.push("docs", {"README.md": "More"}, new=True)
    others = [project.open_pull("docs"), project.follow_ups(number)[0]["number"]]

    for other in others:
        assert bot.sees(other).outputs == {"outcome": "none"}
        assert not project.bot_comments(other)
    assert (len(bot.jobs), len(repo.checks)) == (1, 1)


def test_the_config_comes_from_the_base_branch(project, bot):
    configure(project, "min-speedup: 1.5\n")

    bot.sees(project.propose(files={CONFIG: "min-speedup: 1.01\n"}))

    assert bot.jobs[0].settings.min_speedup == 1.5


def test_a_wrong_config_is_told_only_where_python_changed(project, bot):
    configure(project, "min-spedup: 1.5\n")
    project.push("docs", {"README.md": "More"}, new=True)
    docs, model = project.open_pull("docs"), project.propose()

    with pytest.raises(BadInput, match="min-speedup"):
        bot.sees(model)

    assert (bot.sees(docs).exit_code, project.sticky(docs)) == (0, "")
    assert "min-spedup" in project.sticky(model)


@pytest.mark.parametrize(
    ("config", "outcome", "conclusion", "exit_code"),
    [
        ("", "kept", "success", 0),
        ("", "failed", "neutral", 0),
        ("", "unmeasured", "neutral", 0),
        ("blocking: true\n", "kept", "success", 0),
        ("blocking: true\n", "failed", "failure", 2),
        ("blocking: true\n", "unmeasured", "failure", 3),
    ],
)
def test_could_not_run_differs_from_no_speedup(
    project, bot, repo, config, outcome, conclusion, exit_code
):
    if config:
        configure(project, config)
    number = project.propose(files=behaves(outcome))

    step = bot.sees(number)

    assert [check["conclusion"] for check in repo.checks.values()] == [conclusion]
    assert (step.exit_code, step.outputs["outcome"]) == (exit_code, outcome)
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_a_push_at_the_last_moment_is_seen_before_publishing(project, bot):
    number = project.propose()
    engine = bot.engine
    bot.engine = lambda *arguments: (engine(*arguments), project.push("topic"))

    assert bot.sees(number).outputs == {"outcome": "none"}

    assert "Superseded" in project.sticky(number)
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_a_run_that_could_not_decide_leaves_the_follow_up_open_with_a_warning(
    project, number, push
):
    push(behaves("failed"))
    push()
    [outdated] = project.follow_ups(number)
    assert (outdated["state"], outdated["body"].count("Do not merge")) == ("open", 1)

    push(behaves("win"))
    assert "Do not merge" not in project.follow_ups(number)[0]["body"]


def test_a_refusal_holds_for_the_same_change_and_not_for_another(project, number, push):
    project.set_state(project.follow_ups(number)[0]["number"], "closed")

    push()
    assert states(project, number) == ["closed"]
    push(behaves("another"))
    assert states(project, number) == ["closed", "open"]
    push(behaves("win"))
    assert states(project, number) == ["closed", "closed"]


def test_reopening_takes_a_refusal_back(project, number, push):
    follow_up = project.follow_ups(number)[0]
    project.set_state(follow_up["number"], "closed")
    push()

    project.set_state(follow_up["number"], "open")
    push()

    assert project.patch_on(follow_up["head"]["ref"])[0] == project.tip("topic")


def test_taking_the_model_out_closes_the_follow_up(project, number, push):
    push(dict.fromkeys(recorded.source()))

    assert states(project, number) == ["closed"]
    assert "no longer changes a model" in project.sticky(number)


def test_closing_the_source_clears_up_and_reopening_it_starts_again(project, bot, number):
    project.set_state(number, "closed")
    bot.sees(number, "closed")
    assert states(project, number) == ["closed"]
    assert project.tip(f"kernelopt/pr-{number}") is None

    project.set_state(number, "open")
    bot.sees(number, "reopened")
    assert states(project, number) == ["closed", "open"]


def test_a_follow_up_with_a_persons_commit_is_not_closed(project, bot, number, push):
    theirs = project.push(f"kernelopt/pr-{number}")

    push(behaves("kept"))
    project.set_state(number, "closed")
    bot.sees(number, "closed")

    assert states(project, number) == ["open"]
    assert project.tip(f"kernelopt/pr-{number}") == theirs


def test_a_persons_push_that_races_the_bots_wins(project, fake, number, push, monkeypatch):
    branch, interfere, theirs = f"kernelopt/pr-{number}", fake.interfere, []

    def push_first(**when):
        interfere(**when)
        is_about_to_push = fake.requests[-1].endswith("receive-pack")
        if is_about_to_push and not theirs:
            theirs.append("on its way")
            theirs.append(project.push(branch))

    fake.requests[:] = ["GET /"]
    monkeypatch.setattr(fake, "interfere", push_first)
    push()

    assert project.tip(branch) == theirs[1]
    assert "a person's commit" in project.sticky(number)


def test_merging_the_follow_up_starts_no_run(project, bot, repo, number):
    project.merge(project.follow_ups(number)[0]["number"])
    repo.follow_branches()

    bot.sees(number, "synchronize")

    assert len(bot.jobs) == 1
    assert "was merged" in project.sticky(number)


def test_a_persons_commit_that_was_merged_does_not_hold_the_branch(project, repo, number, push):
    project.push(f"kernelopt/pr-{number}")
    project.merge(project.follow_ups(number)[0]["number"])

    push({**recorded.source(), **behaves("another")})

    assert states(project, number) == ["closed", "open"]


@pytest.mark.parametrize(("method", "delete_branch"), [("merge", True), ("squash", False)])
def test_a_merge_moves_the_follow_up_to_the_base(project, bot, number, method, delete_branch):
    project.push("main", {"unrelated.txt": "from another pull request"})
    project.merge(number, method, delete_branch)

    for _ in range(2):
        bot.sees(number, "closed")

    [follow_up] = [pull for pull in project.follow_ups(number) if pull["state"] == "open"]
    assert follow_up["base"]["ref"] == "main"
    assert project.patch_on(follow_up["head"]["ref"])[0] == project.tip("main")
    assert len(bot.jobs) == 2


def test_a_merge_after_a_refusal_starts_no_run(project, bot, number):
    project.set_state(project.follow_ups(number)[0]["number"], "closed")
    time.sleep(1)  # GitHub's times are whole seconds
    project.merge(number)

    bot.sees(number, "closed")

    assert (len(bot.jobs), states(project, number)) == (1, ["closed"])
    assert project.tip(f"kernelopt/pr-{number}") is None


@pytest.mark.parametrize(
    ("error", "said"),
    [(CouldNotRun("the GPU fell off the bus"), "fell off"), (KeyboardInterrupt(), "Interrupted")],
)
def test_a_run_that_breaks_off_says_so(project, bot, repo, error, said):
    def break_off():
        raise error

    number = project.propose()
    bot.meanwhile = break_off

    with pytest.raises(type(error)):
        bot.sees(number)

    assert said in project.sticky(number)
    assert [check["conclusion"] for check in repo.checks.values()] == ["neutral"]


def test_a_finished_run_that_only_older_gates_passed_goes_through_the_engine_again(
    project, fake, bot
):
    event = project.pull_event(project.propose())
    fake.fail("receive-pack", 503)
    directory = RunDirectory(Path(bot.handle("pull_request", event).outputs["run-directory"]))
    directory.write_result(replace(directory.read_result(), gates_version=1))

    assert bot.handle("pull_request", event).outputs["follow-up"]
    assert len(bot.jobs) == 2


def test_a_readers_copy_of_the_marker_is_not_believed(project, bot):
    number = project.propose()
    forged = markers.mark(markers.Sticky(project.tip("topic"), "settled"), "Nothing to see")
    project.comment(number, forged, by=READER)

    bot.sees(number)

    assert states(project, number) == ["open"]
    assert project.api("GET", f"/issues/{number}/comments")[0]["body"] == forged


def test_a_newer_versions_marker_is_left_alone(project, bot):
    number = project.propose()
    project.comment(number, "<!-- kernelopt:sticky v2 {} -->")

    with pytest.raises(BadInput, match="upgrade kernelopt"):
        bot.sees(number)

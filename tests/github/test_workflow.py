"""What the Action does about the ways of GitHub's workflows: forks, matrices and lost events."""

import pytest

from kernelopt.bot.publish import markers, sweep
from kernelopt.engine.processes import sandbox
from tests.github.test_refresh import weekly
from tests.support.bot import Bot
from tests.support.fake_repository import now
from tests.support.project import BOT, READER
from tests.support.standin import behaves


def test_under_blocking_a_forks_job_fails_until_it_was_measured(project, fake, bot, monkeypatch):
    monkeypatch.setattr(sandbox, "resolve", lambda _: "bubblewrap")
    number = project.propose(by=READER)
    approval = f"/kernelopt {project.pull(number)['head']['sha']}"
    assert bot.sees(number).exit_code == 0
    project.push("main", {".github/kernelopt.yml": "blocking: true\n"})

    step = bot.sees(number)
    assert (step.exit_code, approval in step.summary, bot.jobs) == (3, True, [])
    assert all(line.startswith("GET") or "upload-pack" in line for line in fake.requests)

    bot.is_told(number, approval)
    assert bot.sees(number).exit_code == 0

    project.push("topic", by=READER)
    assert bot.sees(number, "synchronize").exit_code == 3

    project.push("topic", {"model.py": None}, by=READER)
    assert bot.sees(number, "synchronize").exit_code == 0


def test_two_kinds_of_gpu_share_no_comment_check_branch_or_artifact(project, bot, repo, tmp_path):
    (tmp_path / "other").mkdir()
    other = Bot(project, tmp_path / "other")
    bot.environment["KERNELOPT_GPU"], other.environment["KERNELOPT_GPU"] = "gpu", "L40S 48GB"
    number = project.propose()

    steps = [bot.sees(number), other.sees(number)]

    assert [s.outputs["artifact"] for s in steps] == ["kernelopt-run", "kernelopt-run-l40s-48gb"]
    assert len({check["name"] for check in repo.checks.values()}) == 2
    assert len(project.bot_comments(number)) == 2

    project.push("topic", behaves("kept"))
    other.sees(number, "synchronize")
    assert {pull["head"]["ref"]: pull["state"] for pull in repo.pulls.values()} == {
        "topic": "open",
        f"kernelopt/pr-{number}": "open",
        f"kernelopt/pr-{number}-l40s-48gb": "closed",
    }


def test_jobs_that_name_no_gpu_still_get_artifacts_of_their_own(project, bot):
    bot.environment |= {"GITHUB_JOB": "big", "KERNELOPT_JOB_INDEX": "1"}

    assert bot.sees(project.propose()).outputs["artifact"] == "kernelopt-run-big-1"


@pytest.mark.parametrize("next_job", ["weekly", "another pull request"])
def test_a_source_that_was_closed_with_no_event_loses_its_follow_up(project, bot, next_job):
    number = project.propose()
    bot.sees(number)
    project.set_state(number, "closed")

    if next_job == "weekly":
        weekly(bot)
    else:
        project.push("docs", {"README.md": "More"}, new=True)
        bot.sees(project.open_pull("docs"))

    assert [pull["state"] for pull in project.follow_ups(number)] == ["closed"]
    assert project.tip(f"kernelopt/pr-{number}") is None


def test_a_push_with_no_event_outdates_the_follow_up(project, bot):
    number = project.propose()
    bot.sees(number)
    weekly(bot)
    assert "Do not merge" not in project.follow_ups(number)[0]["body"]

    project.push("topic")
    weekly(bot)

    assert "Do not merge" in project.follow_ups(number)[0]["body"]


def test_the_weekly_check_ends_what_a_dead_runner_left_running(project, bot, repo):
    dead, alive = project.propose("dead"), project.propose("alive")
    running = markers.mark(markers.Sticky(project.tip("dead"), "running"), "Running")
    repo.create_comment(dead, BOT, running)["updated_at"] = now(-sweep.DEAD_AFTER_S - 60)
    repo.create_comment(alive, BOT, running)
    fields = {"name": "kernelopt report", "head_sha": project.tip("dead"), "status": "in_progress"}
    check = repo.create_check(**fields)

    weekly(bot)

    assert ("Interrupted" in project.sticky(dead), check["status"]) == (True, "completed")
    assert project.sticky(alive) == running

"""Catching up on events that started no workflow, and on runners that died."""

import pytest

from kernelopt.bot.publish import markers, sweep
from tests.support.fake_repository import now
from tests.support.project import BOT
from tests.support.refresh import weekly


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

"""The comparison in the comment and the check."""

from dataclasses import replace

import pytest

from kernelopt.bot.publish import markers
from kernelopt.engine.core.comparison import Base, BaseComparison, Cause, LineTime
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import Job
from kernelopt.engine.store.rundir import RunDirectory
from tests.support import recorded, standin
from tests.support.bot import Bot
from tests.support.project import git

CAUSE = Cause("model.py:12", "graph-break", "a new graph break", "Model.forward", 2.0, 1.0)
LINES = (LineTime("model.py:12", "Model.forward", 10.0, 12.0),)
SLOWER = BaseComparison("slower", "", 1.2, 1.19, 1.21, 10.0, 12.0, causes=(CAUSE,), lines=LINES)
EQUAL = BaseComparison("unchanged", ratio=1.0, has_equal_kernels=True)


def compares(bot, comparison, result=None, searching=lambda: None):
    def engine(job, directory, progress):
        found = result or standin.without_a_gain("kept")
        [target] = found.targets
        directory.write_job(job)
        bot.on_compared({target.name: comparison})
        searching()
        found = replace(found, targets=(replace(target, comparison=comparison),))
        return standin.write_run(directory, job.head_sha, found)

    bot.engine = engine


def test_the_comment_is_posted_once_and_then_edited(on_gitea, tmp_path):
    bot, number, seen = Bot(on_gitea, tmp_path), on_gitea.propose(), []
    fork_point = on_gitea.tip("main")
    on_gitea.push("main")

    def look():
        seen.extend(on_gitea.api("GET", f"/issues/{number}/comments"))

    compares(bot, SLOWER, recorded.result(), look)
    step = bot.sees(number)
    look()

    early, final = seen
    assert (step.exit_code, early["id"], bot.jobs[0].base.sha) == (0, final["id"], fork_point)
    assert [markers.read(markers.Sticky, it["body"]).phase for it in seen] == ["running", "settled"]
    for text in (markers.strip(comment["body"]) for comment in seen):
        assert "20% slower" in text.partition("\n")[0] and CAUSE.source in text
    [follow_up] = on_gitea.follow_ups(number)
    git(on_gitea.clone, "fetch", "--quiet", on_gitea.url(), follow_up["head"]["ref"])
    assert "slower" not in follow_up["body"] + git(on_gitea.clone, "log", "-1", "FETCH_HEAD")


@pytest.mark.parametrize(
    ("is_over", "ending", "level"),
    [(False, (0, "success"), "warning"), (True, (1, "failure"), "failure")],
)
def test_only_max_slowdown_fails_the_job_and_running_it_again_does_not_help(
    project, bot, repo, is_over, ending, level
):
    event = project.pull_event(project.propose())
    compares(bot, replace(SLOWER, exceeds_limit=is_over))

    for _ in range(2):
        step = bot.handle("pull_request", event)

        [check] = repo.checks.values()
        [note] = check["output"]["annotations"]
        assert (step.exit_code, check["conclusion"]) == ending
        assert (note["path"], note["start_line"], note["annotation_level"]) == (
            "model.py",
            12,
            level,
        )
    assert len(bot.jobs) == 1


def test_a_new_try_forgets_all_but_the_comparisons(tmp_path):
    directory, job = RunDirectory(tmp_path), Job("", (), head_sha="a", base=Base("", "b"))
    directory.write_comparisons(job, {"model.py": SLOWER})
    standin.write_run(directory, "a")

    directory.clear()

    assert not directory.finished and directory.read_comparisons(job) == {"model.py": SLOWER}
    assert directory.read_comparisons(replace(job, base=Base("", "c"))) == {}


def test_equal_kernels_get_one_line(project, bot):
    number = project.propose()
    compares(bot, EQUAL)

    bot.sees(number)

    assert len(markers.strip(project.sticky(number)).splitlines()) == 1


def test_a_search_that_breaks_leaves_the_comparison(project, bot, repo):
    def fail():
        raise CouldNotRun("the disk is full")

    number = project.propose()
    compares(bot, replace(SLOWER, exceeds_limit=True), searching=fail)

    with pytest.raises(CouldNotRun):
        bot.sees(number)

    assert CAUSE.source in project.sticky(number) and "disk" in project.sticky(number)
    assert [check["conclusion"] for check in repo.checks.values()] == ["failure"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("search: false\nmax-slowdown: 5%", (False, 0.05)),
        ("compare: false", (True, None)),
    ],
)
def test_the_config_says_what_runs(project, bot, config, expected):
    project.push("main", {".github/kernelopt.yml": config})

    bot.sees(project.propose())

    [job] = bot.jobs
    assert (job.searches, job.base and job.base.max_slowdown) == expected

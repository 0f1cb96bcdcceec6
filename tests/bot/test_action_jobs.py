"""The Action in a fork's job, and in a matrix of jobs."""

from kernelopt.engine.processes import sandbox
from tests.support.bot import Bot
from tests.support.project import READER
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

"""The scheduled check and its pull request. What `check` and the search find is given."""

import pytest

from kernelopt.engine import check
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.core.errors import BadInput
from tests.support import openapi, recorded
from tests.support.bot import Bot
from tests.support.refresh import finds, removes, weekly, with_replacements

BRANCH = "kernelopt/refresh"


@pytest.fixture
def bot(bot):
    return with_replacements(bot)


def states(project):
    pulls = sorted(project.api("GET", "/pulls?state=all"), key=lambda pull: pull["number"])
    return [pull["state"] for pull in pulls if pull["head"]["ref"] == BRANCH]


def test_on_gitea_merging_the_refresh_leaves_the_model_as_it_was(on_gitea, tmp_path):
    bot = with_replacements(Bot(on_gitea, tmp_path))
    number = int(weekly(bot).outputs["follow-up"].rpartition("/")[2])

    on_gitea.merge(number)
    bot.checker = check.run

    assert weekly(bot).outputs["outcome"] == "current"
    assert on_gitea.tip(BRANCH) is None
    on_gitea.push("main")
    assert {f.name: f.read_bytes() for f in on_gitea.clone.rglob("*.py")} == recorded.source()


def test_it_is_quiet_when_all_is_current(project, bot, fake):
    bot.checker = finds("current")
    step = weekly(bot)
    assert (step.exit_code, step.outputs["outcome"], bot.jobs) == (0, "current", [])
    assert all(line.startswith("GET") or "upload-pack" in line for line in fake.requests)


def test_one_pull_request_follows_the_branch_until_nothing_is_stale(project, bot):
    payload = openapi.payloads("workflow_dispatch")[0] | {"inputs": {"pull-request": ""}}
    assert bot.handle("workflow_dispatch", payload).outputs["outcome"] == "stale"
    weekly(bot)
    assert (states(project), len(bot.jobs)) == (["open"], 1)

    tip = project.push("main")
    bot.checker = finds("undecided")
    weekly(bot)
    assert "Do not merge" in project.pull(1)["body"]
    bot.checker = finds("stale")
    weekly(bot)
    assert (states(project), project.pull(1)["head"]["sha"]) == (["open"], project.tip(BRANCH))
    assert tip in project.pull(1)["body"] and "Do not merge" not in project.pull(1)["body"]

    bot.checker = finds("current")
    weekly(bot)
    assert (states(project), project.tip(BRANCH)) == (["closed"], None)


def test_closed_by_a_person_it_is_not_offered_again_until_torch_changes(project, bot):
    weekly(bot)
    project.set_state(1, "closed")
    project.push("main")

    assert "#1 was closed" in weekly(bot).summary
    assert (states(project), len(bot.jobs)) == (["closed"], 1)

    bot.checker = finds("stale", torch="9.0.0")
    weekly(bot)
    assert states(project) == ["closed", "open"]


@pytest.mark.parametrize("status", ["current", "stale"])
def test_another_gpu_leaves_the_open_refresh_alone(project, bot, status):
    weekly(bot)
    before = project.pull(1)
    bot.checker = finds(status, gpu="A100")
    weekly(bot)
    assert (project.pull(1), states(project), len(bot.jobs)) == (before, ["open"], 1)


def test_without_the_gates_nothing_but_a_removal_is_pushed(project, bot):
    bot.engine = removes({"new.py": b"import os\n"})
    with pytest.raises(BadInput, match="did not pass all four gates"):
        weekly(bot)
    assert project.tip(BRANCH) is None


def test_deleting_a_model_gets_a_follow_up_that_removes_its_replacements(project, bot):
    project.push("topic", {"model.py": None}, new=True)
    step = bot.sees(project.open_pull("topic"))

    assert [target.skip_reason for target in bot.jobs[0].targets] == [prune.GONE]
    assert step.outputs["follow-up"] == project.pull(2)["html_url"]
    assert project.pull(2)["title"] == "Retire stale kernels after #1"


def test_a_model_that_only_moved_is_run_so_that_it_keeps_its_replacements(project, bot):
    project.push("topic", {"model.py": None, "net.py": recorded.patch()["model.py"]}, new=True)
    bot.sees(project.open_pull("topic"))

    targets = {target.name: bool(target.skip_reason) for target in bot.jobs[0].targets}
    assert targets == {"model.py": True, "net.py": False}

"""A follow-up's life on a real Gitea, which sends its own signed webhooks to `kernelopt serve`."""

import time

import pytest

from kernelopt.bot.pipeline import confinement
from kernelopt.engine import report
from kernelopt.engine.core.types import Host
from tests.support import recorded
from tests.support.project import READER, bot_environment, git
from tests.support.servers import wait_for
from tests.support.service import SECRET, Server
from tests.support.standin import HURRY, behaves


@pytest.fixture(scope="module")
def server(gitea, tmp_path_factory):
    environment = {**bot_environment(gitea), HURRY: "1"}
    with Server(tmp_path_factory.mktemp("service"), environment) as server:
        yield server.ready()


@pytest.fixture
def project(on_gitea, server):
    on_gitea.forge.add_webhook(on_gitea.repository, f"{server.url}/webhook", SECRET)
    yield on_gitea
    assert not server.logged(level="error")


def said(project, number, *words):
    wait_for(lambda: all(word in project.sticky(number) for word in words), f"{words}")


def offered(project, number, sha):
    said(project, number, sha, "its report are in #")
    return project.follow_ups(number)[-1]


@pytest.mark.slow
def test_open_and_push_again_on_a_branch_with_a_hash_in_its_name(project):
    branch = "fix/#12-$(id)"
    number = project.propose(branch)
    first = offered(project, number, project.tip(branch))
    assert first["base"]["ref"] == branch
    assert report.render_headline(recorded.result()) in first["body"]

    head = project.push(branch)
    second = offered(project, number, head)

    assert len(project.follow_ups(number)) == 1
    assert (second["number"], second["state"]) == (first["number"], "open")
    assert project.patch_on(second["head"]["ref"]) == (head, recorded.patch())
    assert len(project.bot_comments(number)) == 1
    assert not project.bot_comments(second["number"])


@pytest.mark.slow
def test_a_writers_command_runs_a_draft_and_a_readers_does_not(project, server):
    number = project.propose(title="WIP: a model")
    ours = {"repository": project.repository, "pull": number}

    from_reader = project.comment(number, "/kernelopt", by=READER)
    wait_for(lambda: len(server.logged("no run", **ours)) == 2, "both events to be declined")
    assert project.reactions(from_reader) == ["-1"]
    assert not project.bot_comments(number)

    from_writer = project.comment(number, "/kernelopt")
    offered(project, number, project.tip("topic"))
    assert project.reactions(from_writer) == ["eyes"]


@pytest.mark.slow
def test_a_push_supersedes_the_run_in_flight_and_cancel_stops_the_next(project, server):
    number = project.propose(files=behaves("hang"))
    said(project, number, "Running")

    head = project.push("topic")
    said(project, number, head, "Running")
    time.sleep(1)  # Gitea's times are whole seconds
    project.comment(number, "/kernelopt cancel")
    said(project, number, head, "Cancelled")

    reasons = [line["reason"] for line in server.logged("no run", repository=project.repository)]
    assert any(reason.startswith("Superseded") for reason in reasons)
    assert not project.follow_ups(number)


@pytest.mark.slow
def test_a_persons_commit_on_the_follow_up_is_never_overwritten(project):
    number = project.propose()
    follow_up = offered(project, number, project.tip("topic"))
    theirs = project.push(follow_up["head"]["ref"], {"tuning.txt": "by hand"})

    head = project.push("topic")
    said(project, number, head, "a person's commit", "```diff")

    assert project.tip(follow_up["head"]["ref"]) == theirs
    [after] = project.follow_ups(number)
    assert after["state"] == "open"
    assert "Do not merge" in after["body"]


@pytest.mark.slow
def test_closing_the_follow_up_is_remembered_after_its_branch_is_deleted(project):
    number = project.propose()
    follow_up = offered(project, number, project.tip("topic"))
    project.set_state(follow_up["number"], "closed")
    git(project.clone, "push", project.url(), f":{follow_up['head']['ref']}")

    said(project, number, project.push("topic"), "not offered again")

    assert [pull["state"] for pull in project.follow_ups(number)] == ["closed"]
    assert project.tip(follow_up["head"]["ref"]) is None


@pytest.mark.slow
def test_the_follow_up_closes_when_the_gain_goes_and_reopens_when_it_is_back(project):
    number = project.propose()
    follow_up = offered(project, number, project.tip("topic"))

    said(project, number, project.push("topic", behaves("kept")), f"Closed #{follow_up['number']}")
    assert project.pull(follow_up["number"])["state"] == "closed"

    again = offered(project, number, project.push("topic", behaves("win")))
    assert (again["number"], again["state"]) == (follow_up["number"], "open")


def test_a_fork_runs_only_on_its_full_sha_and_gets_its_patch_in_the_report(project):
    if confinement.resolve_for_fork(Host(sandbox="auto")) is None:
        pytest.skip("bubblewrap does not work here")
    number = project.propose(by=READER)
    head = project.pull(number)["head"]["sha"]

    project.comment(number, "/kernelopt")
    [reply] = wait_for(lambda: project.bot_comments(number), "a reply")
    assert f"/kernelopt {head}" in reply
    assert not project.sticky(number)

    project.comment(number, f"/kernelopt {head}")
    said(project, number, head, "```diff")
    assert project.tip(f"kernelopt/pr-{number}") is None


@pytest.mark.slow
def test_after_a_squash_merge_the_follow_up_is_made_again_on_the_base(project):
    number = project.propose()
    offered(project, number, project.tip("topic"))

    project.merge(number, "squash", delete_branch=True)
    follow_up = offered(project, number, project.tip("main"))

    assert [p["base"]["ref"] for p in project.follow_ups(number) if p["state"] == "open"] == [
        "main"
    ]
    assert project.patch_on(follow_up["head"]["ref"]) == (project.tip("main"), recorded.patch())

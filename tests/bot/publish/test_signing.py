"""Commits that GitHub signs."""

from dataclasses import replace

import pytest

from kernelopt.bot.git.repository import BOT_EMAIL
from kernelopt.engine.store.rundir import patch_sha256
from tests.support import recorded
from tests.support.project import git


def is_signed(repo, branch):
    return "\ngpgsig " in git(repo.folder, "cat-file", "commit", branch)


def test_an_apps_commit_is_signed_holds_the_verified_bytes_and_stays_its_own(
    project, bot, repo, as_app
):
    patch = {**recorded.patch(), "latin.py": b"# \xe9\r\n", "README.md": None}

    def engine(job, directory, _):
        directory.write_patch(patch)
        changes = {"head_sha": job.head_sha, "patch_sha256": patch_sha256(patch)}
        directory.write_result(replace(recorded.result(), **changes))

    number, bot.engine = project.propose(), engine
    branch = f"kernelopt/pr-{number}"
    bot.sees(number)

    head = project.push("topic")
    bot.sees(number, "synchronize")

    assert is_signed(repo, branch)
    assert git(repo.folder, "rev-parse", f"{branch}^") == head
    git(project.clone, "fetch", "--quiet", project.url(), branch)
    git(project.clone, "checkout", "--quiet", "FETCH_HEAD")
    files = {path: project.clone / path for path in patch}
    assert {path: f.read_bytes() if f.exists() else None for path, f in files.items()} == patch


@pytest.mark.parametrize("amendment", [("--all", "--no-edit"), ("--message", "Mine now")])
def test_a_signed_commit_that_a_person_amended_is_left_alone(project, bot, as_app, amendment):
    number = project.propose()
    branch = f"kernelopt/pr-{number}"
    bot.sees(number)
    project.patch_on(branch)
    (project.clone / "README.md").write_text("Tuned")
    git(project.clone, "commit", "--amend", *amendment)
    git(project.clone, "push", "--force", project.url(), f"HEAD:refs/heads/{branch}")
    theirs = project.tip(branch)

    bot.is_told(number, "/kernelopt")

    assert project.tip(branch) == theirs


def test_a_copy_with_other_content_is_never_pushed(project, bot, repo, as_app, monkeypatch):
    create = repo.create_tree
    monkeypatch.setattr(repo, "create_tree", lambda base_tree, tree: create(base_tree, tree[1:]))
    number = project.propose()

    bot.sees(number)

    assert project.patch_on(f"kernelopt/pr-{number}") == (project.tip("topic"), recorded.patch())


def test_with_a_persons_token_the_commit_is_still_the_bots(project, bot, repo):
    number = project.propose()

    bot.sees(number)

    assert git(repo.folder, "log", "-1", "--format=%ae", f"kernelopt/pr-{number}") == BOT_EMAIL

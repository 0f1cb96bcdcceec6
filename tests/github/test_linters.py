"""actionlint, zizmor and hadolint, on our files and on the workflow that users get."""

import subprocess
from importlib.resources import files

import pytest

from tests.support.servers import ROOT, installed

USERS_WORKFLOW = files("kernelopt.bot").joinpath("workflow.yml").read_text()


@pytest.fixture
def workflows(tmp_path):
    pinned = tmp_path / ".github" / "workflows" / "users.yml"
    pinned.parent.mkdir(parents=True)
    pinned.write_text(USERS_WORKFLOW.replace("@COMMIT", f"@{'0' * 40}"))
    return [pinned, *(ROOT / ".github" / "workflows").glob("*.yml")]


def assert_passes(tool, *arguments):
    done = subprocess.run([installed(tool), *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_actionlint(workflows):
    assert_passes(
        "actionlint/bin/actionlint", "-config-file", ".github/actionlint.yaml", *workflows
    )


def test_zizmor(workflows):
    assert_passes("linters/bin/zizmor", "--offline", "action.yml", *workflows)


def test_hadolint():
    assert_passes("linters/bin/hadolint", "Dockerfile")


def test_the_docs_show_the_workflow_that_users_get():
    assert USERS_WORKFLOW in (ROOT / "docs" / "github.md").read_text()

"""actionlint, zizmor and hadolint, on our files and on the workflow that users get."""

import subprocess
from importlib.resources import files

import pytest

from tests.support.servers import ROOT, installed

USERS_WORKFLOWS = {
    name: files("kernelopt.bot").joinpath(name).read_text()
    for name in ("workflow.yml", "workflow-weekly.yml")
}


@pytest.fixture
def workflows(tmp_path):
    folder = tmp_path / ".github" / "workflows"
    folder.mkdir(parents=True)
    for name, text in USERS_WORKFLOWS.items():
        (folder / name).write_text(text.replace("@COMMIT", f"@{'0' * 40}"))
    return [*folder.iterdir(), *(ROOT / ".github" / "workflows").glob("*.yml")]


def assert_passes(tool, *arguments):
    done = subprocess.run([installed(tool), *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_actionlint(workflows):
    assert_passes(
        "actionlint/bin/actionlint", "-config-file", ".github/actionlint.yaml", *workflows
    )


def test_zizmor(workflows):
    actions = ("action.yml", "scripts/upload/action.yml")
    assert_passes("linters/bin/zizmor", "--offline", *actions, *workflows)


def test_hadolint():
    assert_passes("linters/bin/hadolint", "Dockerfile")


@pytest.mark.parametrize("name", USERS_WORKFLOWS)
def test_the_docs_show_the_workflows_that_users_get(name):
    assert USERS_WORKFLOWS[name] in (ROOT / "docs" / "github.md").read_text()

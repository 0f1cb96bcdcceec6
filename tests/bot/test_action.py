"""`kernelopt action` as a process, and action.yml under act."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.support import openapi, recorded
from tests.support.bot import Bot
from tests.support.servers import ROOT, installed
from tests.support.standin import behaves

UPLOADER = "scripts/upload/action.yml"
HOSTILE = "@octocat <img src=x onerror=alert(1)> ##[error]planted"

TINY_MODEL = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2


def get_inputs():
    return [torch.randn(int(open("sets/size").read()))]


def get_init_inputs():
    return []
"""

WORKFLOW = """\
on: [pull_request, issue_comment]
jobs:
  kernelopt:
    runs-on: self-hosted
    steps:
      - id: kernelopt
        uses: owner/kernelopt@v1
        with:
          python: {python}
          sandbox: none
          data: |
            {data}

            sets={data}
      - run: echo "outcome is ${{{{ steps.kernelopt.outputs.outcome }}}}"
"""

# The real one is fetched from github.com, and talks to its artifact service. This one fails in
# the end, as on Enterprise Server.
UPLOAD_ARTIFACT = """\
inputs: {name: {}, path: {}, include-hidden-files: {}, overwrite: {}}
runs:
  using: composite
  steps:
    - shell: bash
      run: echo uploading ${{ inputs.name }} $(ls "${{ inputs.path }}"); exit 1
"""


def run_action(bot, name, payload):
    command = [sys.executable, "-m", "tests.support.standin", "action"]
    environment = os.environ | bot.runner_environment(name, payload)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return bot.step(done.returncode), done.stdout + done.stderr


def outside_code(markdown):
    return re.sub(r"(?ms)^(`{3,}).*?^\1$|`[^`\n]*`", "", markdown)


def test_opens_a_follow_up_on_gitea(on_gitea, tmp_path):
    number = on_gitea.propose()

    step, log = run_action(Bot(on_gitea, tmp_path), "pull_request", on_gitea.pull_event(number))

    assert (step.exit_code, step.outputs["outcome"]) == (0, "improved"), log
    [follow_up] = on_gitea.follow_ups(number)
    assert step.outputs["follow-up"] == follow_up["html_url"]
    assert on_gitea.patch_on(follow_up["head"]["ref"]) == (on_gitea.tip("topic"), recorded.patch())
    assert len(on_gitea.bot_comments(number)) == 1


def test_titles_paths_and_tracebacks_stay_text(project, fake, bot):
    traceback = f"Traceback:\n::add-mask::planted\n```\n{HOSTILE}"
    number = project.propose(files=behaves("failed", traceback), title=HOSTILE)
    comment = project.comment(number, f"/kernelopt '{HOSTILE}'")

    _, refusal_log = run_action(bot, "issue_comment", project.comment_event(number, comment))
    step, log = run_action(bot, "pull_request", project.pull_event(number))

    [check] = fake.repositories[project.repository].checks.values()
    for markdown in (*project.bot_comments(number), step.summary, check["output"]["summary"]):
        assert "octocat" in markdown
        assert not re.search("@octocat|<img", outside_code(markdown))
    for text in (refusal_log, log):
        assert "planted" in text
        assert not re.search(r"(?m)^\s*::|##\[", text)


def test_outside_actions_it_says_what_to_run_instead():
    done = subprocess.run([sys.executable, "-m", "kernelopt", "action"], capture_output=True)

    assert (done.returncode, b"kernelopt pr" in done.stderr) == (2, True)


def test_an_event_that_is_ignored_needs_no_token(bot):
    del bot.environment["GITHUB_TOKEN"]

    step = bot.handle("pull_request", openapi.payloads("pull_request", "assigned")[0])

    assert (step.exit_code, step.outputs) == (0, {"outcome": "none"})


def test_a_merge_queue_passes_at_once(bot):
    step = bot.handle("merge_group", openapi.payloads("merge_group")[0])

    assert (step.exit_code, step.outputs) == (0, {"outcome": "none"})


def test_the_runner_has_nothing_to_fetch_before_the_job_starts():
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]

    [upload] = [step for step in steps if "uses" in step]
    assert upload["uses"].startswith("./") and upload["continue-on-error"]


@pytest.fixture
def act(on_gitea, tmp_path):
    program = installed("linters/bin/act")
    (data := tmp_path / "my $(data); set").mkdir()
    (data / "size").write_text("8")
    (tmp_path / "workflow.yml").write_text(WORKFLOW.format(python=sys.executable, data=data))
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload" / "action.yml").write_text(UPLOAD_ARTIFACT)
    upload = yaml.safe_load((ROOT / UPLOADER).read_text())["runs"]["steps"][-1]["uses"]
    # What a runner would download: without the virtual environment and the tools.
    action = tmp_path / "action"
    action.mkdir()
    parts = ["action.yml", "pyproject.toml", "scripts", "src", "bot", "engine", "examples"]
    subprocess.run(["cp", "-a", *parts, action], cwd=ROOT, check=True)
    settings = on_gitea.bot_environment()

    def act(event, payload):
        (tmp_path / "event.json").write_text(json.dumps(payload))
        command = [program, event, "-W", tmp_path / "workflow.yml", "-e", tmp_path / "event.json"]
        command += ["-P", "self-hosted=-self-hosted", "--container-daemon-socket", "-"]
        command += ["--no-cache-server", "--action-offline-mode", "-s", "GITHUB_TOKEN"]
        command += ["--local-repository", f"owner/kernelopt@v1={action}"]
        command += ["--local-repository", f"{upload}={tmp_path / 'upload'}"]
        command += ["--env", "PIP_COMPILE=0"]  # most of what it installs is never imported here
        for name in ("GITHUB_API_URL", "GITHUB_SERVER_URL"):
            command += ["--env", f"{name}={settings[name]}"]
        # act would look for a newer release of itself, and keep files in the home folder.
        private = {"ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(tmp_path)}
        environment = os.environ | private | {"GITHUB_TOKEN": settings["GITHUB_TOKEN"]}
        done = subprocess.run(
            command, cwd=on_gitea.clone, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return act


@pytest.mark.slow
def test_act_runs_the_action_and_the_real_engine_for_a_pull_request_and_a_comment(on_gitea, act):
    on_gitea.push("topic", {"tiny.py": TINY_MODEL}, new=True)
    number = on_gitea.open_pull("topic")

    log = act("pull_request", on_gitea.pull_event(number))

    assert re.search("outcome is (unmeasured|kept)", log)  # kept, where there is a GPU
    assert re.search("uploading kernelopt-run .*result.json", log)
    assert "not sandboxed" in on_gitea.sticky(number)
    assert "Installing" in log
    assert not re.search("Installing.*torch", log)
    assert "tiny.py" in on_gitea.sticky(number)
    assert not on_gitea.follow_ups(number)

    comment = on_gitea.comment(number, "/kernelopt status")
    log = act("issue_comment", on_gitea.comment_event(number, comment))

    assert "outcome is none" in log
    assert "Installing" not in log
    assert on_gitea.reactions(comment) == ["+1"]
    assert "[Details]" in on_gitea.bot_comments(number)[-1]

"""The GitHub Action's side of a job: the event comes in a file, and outputs go to others."""

import uuid
from collections.abc import Mapping
from pathlib import Path

from kernelopt.bot import credentials, events, pipeline, policy, refresh
from kernelopt.bot.github import GitHub
from kernelopt.bot.pipeline import DidNotRun, Machine, Ran
from kernelopt.bot.publish import is_decided
from kernelopt.bot.refresh import Upshot
from kernelopt.bot.resources import REPOSITORY_NAME
from kernelopt.engine import report
from kernelopt.engine.errors import BadInput, CouldNotRun

# Of a run's outcomes, the first one here stands for all.
_OUTCOMES = ("improved", "failed", "unmeasured", "paused", "kept", "skipped")


def run(env: Mapping[str, str], machine: Machine) -> int:
    """The exit code. Unless the config says `blocking`, no model can make the job fail."""
    ending = _handle(env, machine)
    if isinstance(ending, Upshot):
        machine.progress(ending.note)
        outputs = {
            "outcome": ending.status,
            "follow-up": ending.pull.html_url if ending.pull else "",
            "run-directory": str(ending.directory.path) if ending.directory else "",
        }
        _write(env, ending.summary, outputs)
        return ending.exit_code
    if isinstance(ending, DidNotRun):
        machine.progress(f"No run: {ending.reason}")
        _write(env, f"No run: {ending.reason}", {"outcome": "none"})
        return 0
    result, follow_up = ending.result, ending.publication.follow_up
    machine.progress(report.terminal(result))
    outputs = {
        "outcome": min((target.outcome for target in result.targets), key=_OUTCOMES.index),
        "follow-up": follow_up.html_url if follow_up else "",
        "run-directory": str(ending.directory.path),
    }
    _write(env, ending.publication.summary, outputs)
    if ending.blocking and not is_decided(result):
        return result.exit_code or CouldNotRun.exit_code
    return 0


def _handle(env: Mapping[str, str], machine: Machine) -> Ran | DidNotRun | Upshot:
    name, path = env.get("GITHUB_EVENT_NAME"), env.get("GITHUB_EVENT_PATH")
    if not name or not path:
        raise BadInput(
            "GITHUB_EVENT_NAME and GITHUB_EVENT_PATH are not set: this command is for GitHub "
            "Actions, and `kernelopt pr` does the same job on a local repository"
        )
    try:
        event = events.parse(name, Path(path).read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read the event in {path}: {error.strerror}") from None
    if event is None and name in events.CHECKUPS:
        # A schedule's payload need not name the repository.
        if not REPOSITORY_NAME.fullmatch(repository := env.get("GITHUB_REPOSITORY", "")):
            raise BadInput("GITHUB_REPOSITORY must name the repository as OWNER/NAME")
        return refresh.run(GitHub(credentials.require(env), repository), machine)
    if event is None:
        return DidNotRun("kernelopt does not act on this event.")
    github = GitHub(credentials.require(env), event.repository)
    if reason := policy.triage(github, event):
        return DidNotRun(reason)
    return pipeline.run(github, event, machine)


def _write(env: Mapping[str, str], summary: str, outputs: Mapping[str, str]) -> None:
    end = uuid.uuid4().hex  # no value can hold it, so none can add an output
    listed = "".join(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items())
    for variable, text in (("GITHUB_STEP_SUMMARY", f"{summary}\n"), ("GITHUB_OUTPUT", listed)):
        if path := env.get(variable):
            with Path(path).open("a", encoding="utf-8", errors="replace") as file:
                file.write(text)

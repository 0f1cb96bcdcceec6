"""Runs a job as a GitHub Action: reads the event's file, and writes the summary and outputs."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kernelopt.bot import events, policy, refresh
from kernelopt.bot.github import credentials
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import REPOSITORY_NAME, Pull
from kernelopt.bot.pipeline import pull_request
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.pipeline.pull_request import Ran
from kernelopt.bot.policy import DidNotRun
from kernelopt.bot.publish import sweep
from kernelopt.bot.publish.conversation import append_error
from kernelopt.bot.publish.verified_run import is_decided
from kernelopt.bot.refresh import RefreshResult
from kernelopt.engine import report
from kernelopt.engine.core.errors import BadInput, CouldNotRun, KerneloptError
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.store.rundir import RunDirectory

Ending = Ran | DidNotRun | RefreshResult

# A run's outcome is the first of these that any of its targets has.
_OUTCOMES = ("improved", "failed", "unmeasured", "paused", "kept", "skipped")
# A job with the names that `kernelopt init` gives it adds no suffix to anything.
_DEFAULT_GPU, _DEFAULT_JOB = "gpu", "kernelopt"


def run(env: Mapping[str, str], machine: Machine) -> int:
    """Return the job's exit code. No model can fail the job unless the config asks for that."""
    step = _Step(env)
    try:
        ending = _handle(env, replace(machine, job_url=_read_job_url(env)), step)
    except (KerneloptError, OSError) as error:
        step.show_error(error)
        raise
    step.show(ending)
    if isinstance(ending, DidNotRun):
        machine.progress(f"No run: {ending.reason}")
        return ending.exit_code
    if isinstance(ending, RefreshResult):
        machine.progress(ending.note)
        return ending.exit_code
    machine.progress(report.render_terminal(ending.result))
    for failure in filter(None, (ending.publication.failure, ending.status_failure)):
        machine.progress(f"kernelopt: could not publish: {failure}")
    if ending.result.is_too_slow or (ending.blocking and not is_decided(ending.result)):
        return ending.result.exit_code or CouldNotRun.exit_code
    # What a repository's rules refuse is no fault of the pull request, if the comment says so.
    return CouldNotRun.exit_code if ending.status_failure or ending.outage else 0


def _handle(env: Mapping[str, str], machine: Machine, step: "_Step") -> Ending:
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
    if not event and name not in events.REFRESH_TRIGGERS:
        return DidNotRun("kernelopt does not act on this event.")
    # A schedule's payload need not name the repository.
    repository = event.repository if event else env.get("GITHUB_REPOSITORY", "")
    if not REPOSITORY_NAME.fullmatch(repository):
        raise BadInput("GITHUB_REPOSITORY must name the repository as OWNER/NAME")
    github = GitHub(credentials.require(env), repository, _read_gpu(env))
    if not event:
        sweep.sweep_all(github)
        return refresh.run(github, machine, step.show)
    if declined := policy.triage(github, event):
        is_fork = declined.awaits_approval
        return pull_request.check_fork(github, event, machine) if is_fork else declined
    ending = pull_request.run(github, event, machine, step.show)
    step.show(ending)
    sweep.close_orphans(github)
    return ending


class _Step:
    """A step writes its summary and outputs to the files that the runner names.

    A result is written as soon as there is one, since the job may be killed while it waits for
    GitHub. What is shown later takes its place.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._artifact = _name_artifact(env)
        names = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")
        self._files = [Path(env[name]) if env.get(name) else None for name in names]
        # An earlier command of the same step may have written there.
        self._starts = [f.stat().st_size if f and f.exists() else 0 for f in self._files]
        self._summary = ""
        self._outputs: dict[str, str] = {}

    def show(self, ending: Ending) -> None:
        if isinstance(ending, DidNotRun):
            self._summary, self._outputs = f"No run: {ending.reason}", {"outcome": "none"}
        elif isinstance(ending, RefreshResult):
            self._summary = ending.summary
            self._set_outputs(ending.status, ending.pull, ending.directory)
        else:
            self._summary = ending.publication.job_summary
            if ending.status_failure:
                lead = append_error("The pull request could not be told.", ending.status_failure)
                self._summary = f"{lead}\n\n{self._summary}"
            outcomes = (target.outcome for target in ending.result.targets)
            outcome = min(outcomes, key=_OUTCOMES.index)
            self._set_outputs(outcome, ending.publication.follow_up, ending.directory)
        self._write()

    def show_error(self, error: Exception) -> None:
        self._summary = f"{append_error('kernelopt could not run.', error)}\n\n{self._summary}"
        self._write()

    def _set_outputs(self, outcome: str, pull: Pull | None, directory: RunDirectory | None) -> None:
        self._outputs = {
            "outcome": outcome,
            "follow-up": pull.html_url if pull else "",
            "run-directory": str(directory.path) if directory else "",
            "artifact": self._artifact if directory else "",
        }

    def _write(self) -> None:
        end = uuid.uuid4().hex  # no value can hold it, so none can add an output
        listed = "".join(f"{name}<<{end}\n{text}\n{end}\n" for name, text in self._outputs.items())
        texts = (f"{redact(self._summary)}\n", listed)
        for path, start, text in zip(self._files, self._starts, texts, strict=True):
            if path:
                with path.open("a", encoding="utf-8", errors="replace") as file:
                    if path.is_file():  # and not a terminal or a pipe
                        file.truncate(start)
                    file.write(text)


def _read_gpu(env: Mapping[str, str]) -> str:
    """Return the `gpu` input in a form that a branch's name can hold."""
    name = "-".join(re.findall("[a-z0-9]+", env.get("KERNELOPT_GPU", "").lower()))[:40]
    return "" if name == _DEFAULT_GPU else name


def _name_artifact(env: Mapping[str, str]) -> str:
    """Return a name that no other job of the workflow uses, or one would overwrite another."""
    job, index = env.get("GITHUB_JOB", ""), env.get("KERNELOPT_JOB_INDEX", "")
    parts = ["" if job == _DEFAULT_JOB else job, _read_gpu(env) or ("" if index == "0" else index)]
    return "-".join(filter(None, ["kernelopt-run", *parts]))


def _read_job_url(env: Mapping[str, str]) -> str:
    parts = [env.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    return "{}/{}/actions/runs/{}".format(*parts) if all(parts) else ""

"""One job, from an event to a published result. The Action and the service both end up here.

Any step may be run twice: each looks at GitHub before it writes, and the engine resumes.
"""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kernelopt.bot import policy
from kernelopt.bot.events import Event
from kernelopt.bot.followup import FollowUp
from kernelopt.bot.github import GitHub
from kernelopt.bot.markers import Sticky
from kernelopt.bot.plan import Plan, Planner
from kernelopt.bot.publish import Publication, is_decided, publish
from kernelopt.bot.remote import Remote
from kernelopt.bot.status import Status
from kernelopt.bot.storage import Storage
from kernelopt.bot.thread import Thread, sentence, with_error
from kernelopt.bot.watch import Cancelled, Stopped, Watch
from kernelopt.engine import check, codec, sandbox
from kernelopt.engine.config import Config
from kernelopt.engine.errors import BadInput
from kernelopt.engine.rundir import RunDirectory
from kernelopt.engine.types import Host, Job, Result

Progress = Callable[[str], None]
Engine = Callable[[Job, RunDirectory, Progress], Result]
Checker = Callable[[Path, Config, Host, Progress], check.Checkup]

NOT_SANDBOXED = "This run was not sandboxed: its machine has neither bubblewrap nor Docker."
FORK_NEEDS_SANDBOX = (
    "A fork runs only in a sandbox, and this machine has neither bubblewrap nor Docker. "
    "`kernelopt doctor` there says how to get one."
)


@dataclass(frozen=True)
class Machine:
    engine: Engine
    storage: Storage
    host: Host
    progress: Progress  # what it raises unwinds the job
    checker: Checker = check.run

    def host_for(self, repository: str) -> Host:
        cache, memory = self.storage.cache(repository), self.storage.memory(repository)
        return replace(self.host, cache=str(cache), memory=str(memory))


@dataclass(frozen=True)
class Ran:
    result: Result
    publication: Publication
    directory: RunDirectory
    blocking: bool


@dataclass(frozen=True)
class DidNotRun:
    reason: str  # Markdown


def run(github: GitHub, event: Event, machine: Machine) -> Ran | DidNotRun:
    with machine.storage.claim(machine.progress):
        return _Pipeline(github, event, machine).run()


def with_sandbox_note(result: Result, host: Host) -> Result:
    if result.environment and host.sandbox == "none":
        return replace(result, notes=(NOT_SANDBOXED, *result.notes))
    return result


class _Pipeline:
    def __init__(self, github: GitHub, event: Event, machine: Machine) -> None:
        self._github = github
        self._event = event
        self._machine = machine
        self._pull = github.pull(event.number)
        self._thread = Thread(github, event.number)
        self._remote = Remote(github, machine.storage.clone(github.repository))
        self._follow_up = FollowUp(github, self._remote, self._pull)
        self._watch = Watch(github, event, self._pull.tip)

    def run(self) -> Ran | DidNotRun:
        # Asked again, since the head may have moved while the job waited.
        if reason := policy.objection(self._event, self._pull):
            return self._decline(reason)
        if self._pull.is_abandoned:
            return self._wind_up("was closed")
        if self._watch.is_cancelled():
            return DidNotRun("Cancelled.")
        if self._event.command is None and (reason := self._nothing_new()):
            return DidNotRun(reason)
        if self._pull.is_fork and self._sandbox == "none":
            return self._decline(FORK_NEEDS_SANDBOX)
        plan = self._plan()
        return self._measure_and_publish(plan) if isinstance(plan, Plan) else plan

    @functools.cached_property
    def _sandbox(self) -> Literal["bubblewrap", "docker", "none"]:
        """Decided once, so that `auto` cannot let a fork in and then find no sandbox."""
        return sandbox.resolve(self._machine.host)

    def _nothing_new(self) -> str | None:
        pull, state = self._pull, self._thread.state()
        settled = state.sha if state and state.phase == "settled" else None
        if settled == pull.tip:
            return "This commit has been measured."
        if pull.is_merged and settled == pull.head.sha and not self._follow_up.pending:
            self._follow_up.delete_spent_branch()
            return "This pull request was merged with nothing on offer."
        merged = self._follow_up.merged_as(pull.tip)
        if merged and merged[1].sha == settled:
            text = sentence(pull.tip, f"#{merged[0].number} was merged")
            self._thread.set_sticky(Sticky(pull.tip, "settled"), text)
            return "The follow-up was merged."
        return None

    def _plan(self) -> Plan | DidNotRun:
        planner = Planner(self._remote, self._pull)
        command = self._event.command
        try:
            config = planner.config()
        except BadInput as error:
            if not command and not planner.changes_python:
                return DidNotRun("This pull request changes no Python file.")
            text = sentence(self._pull.tip, "The config on the base branch is wrong")
            self._thread.set_sticky(Sticky(self._pull.tip, "unsettled"), with_error(text, error))
            raise
        if not command and any(label.name == config.skip_label for label in self._pull.labels):
            return DidNotRun("This pull request has the skip label.")
        try:
            plan = planner.plan(config, command, self._follow_up.pending)
        except BadInput as error:
            if self._event.kind != "comment":
                raise
            return self._decline(with_error("Nothing was run. See `/kernelopt help`.", error))
        if plan.targets:
            return plan
        self._wind_up("no longer changes a model")
        return self._decline("This pull request changes no model or kernel that kernelopt knows.")

    def _measure_and_publish(self, plan: Plan) -> Ran | DidNotRun:
        identity = (self._event, self._pull.tip, plan)
        directory = RunDirectory(self._machine.storage.run(identity))
        blocking = plan.config.blocking
        status = Status(self._github, self._pull, codec.digest(identity), blocking=blocking)
        try:
            result = self._measure(plan, directory)
            source = self._watch.check()
            publication = publish(
                self._github, self._remote, source, result, directory.read_patch()
            )
        except Stopped as stop:
            status.stop(str(stop), settled=isinstance(stop, Cancelled))
            return DidNotRun(f"{stop}.")
        except KeyboardInterrupt:
            status.stop("Interrupted")
            raise
        except Exception as error:
            status.stop("Could not run", error=error)
            raise
        status.finish(result, publication)
        return Ran(result, publication, directory, blocking)

    def _measure(self, plan: Plan, directory: RunDirectory) -> Result:
        def progress(text: str) -> None:
            self._machine.progress(text)
            self._watch.tick()

        if directory.finished and not is_decided(directory.read_result()):
            shutil.rmtree(directory.path)  # a job that is run again deserves a new try
            directory.path.mkdir()
        pull, scratch = self._pull, self._machine.storage.scratch
        if pull.is_fork:
            # Compiled code in a cache is run by later jobs, so a fork's is thrown away. Nor may a
            # fork leave lessons for later prompts, or see the kernels of other branches.
            (cache := scratch / "cache").mkdir(exist_ok=True)
            host = replace(self._machine.host, cache=str(cache), memory=str(scratch / "own"))
        else:
            host = self._machine.host_for(self._event.repository)
        host = replace(host, sandbox=self._sandbox)
        if not directory.finished:
            with self._remote.local.export(pull.tip) as root:
                settings = plan.config.settings
                job = Job(str(root), plan.targets, settings, host, pull.tip, plan.reproduce)
                self._machine.engine(job, directory, progress)
        return with_sandbox_note(directory.read_result(), host)

    def _wind_up(self, what_happened: str) -> DidNotRun:
        """Takes back what earlier runs left, and stays silent if there were none."""
        pull, reason = self._pull, f"This pull request {what_happened}"
        standing = self._follow_up.withdraw(f"#{pull.number} {what_happened}")
        if self._thread.sticky():
            text = sentence(pull.tip, reason, standing.note)
            self._thread.set_sticky(Sticky(pull.tip, "unsettled"), text)
        return DidNotRun(f"{reason}.")

    def _decline(self, reason: str) -> DidNotRun:
        policy.explain(self._github, self._event, reason)
        return DidNotRun(reason)

"""One job, from an event to a published result. The Action and the service both end up here.

Any step may be run twice: each looks at GitHub before it writes, and the engine resumes.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelopt.bot import policy
from kernelopt.bot.events import Event
from kernelopt.bot.git.repository import GitError
from kernelopt.bot.github.api import Unavailable
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import BranchMoved, Remote
from kernelopt.bot.pipeline import confinement
from kernelopt.bot.pipeline.finalize import finalize
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.pipeline.plan import Plan, Planner
from kernelopt.bot.pipeline.watch import Cancelled, Stopped, Watch
from kernelopt.bot.publish import follow_up
from kernelopt.bot.publish.branch import Standing
from kernelopt.bot.publish.conversation import Conversation, sentence, with_error
from kernelopt.bot.publish.follow_up import FollowUp
from kernelopt.bot.publish.markers import Sticky
from kernelopt.bot.publish.status import Status
from kernelopt.bot.publish.verified_run import STOPPED, Publication, VerifiedRun, is_decided
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import Host, Job, Result
from kernelopt.engine.store.rundir import RunDirectory

# After these, the same job may work later.
OUTAGES = (Unavailable, GitError, BranchMoved, OSError)


@dataclass(frozen=True)
class Ran:
    result: Result
    publication: Publication
    directory: RunDirectory
    blocking: bool
    status_failure: CouldNotRun | None = None  # the comment or the check could not be written

    @property
    def outage(self) -> Exception | None:
        """Return the failure that publishing again may get past, if there was one."""
        failures = (self.status_failure, self.publication.failure)
        return next((failure for failure in failures if isinstance(failure, OUTAGES)), None)


@dataclass(frozen=True)
class DidNotRun:
    reason: str  # Markdown
    exit_code: int = 0


def run(
    github: GitHub, event: Event, machine: Machine, keep: Callable[[Ran], None] = lambda _: None
) -> Ran | DidNotRun:
    """`keep` gets the result before GitHub does, in case the job does not live to return it."""
    with machine.storage.claim(machine.progress):
        return _Pipeline(github, event, machine).run(keep)


def hold_fork(github: GitHub, event: Event, machine: Machine) -> DidNotRun:
    """Under `blocking`, fail the job of a fork that is yet to be measured. This only reads."""
    pull = github.get_pull(event.number)
    passed = DidNotRun(policy.FORK_NEEDS_COMMAND)
    if not pull.is_open or pull.draft:
        return passed
    with machine.storage.claim(machine.progress):
        planner = Planner(Remote(github, machine.storage.clone(github.repository)), pull)
        try:
            config = planner.config()
        except BadInput:
            if planner.changes_python:
                raise
            return passed
        if not config.blocking or pull.has_label(config.skip_label):
            return passed
        if not _runs_code(planner.plan(config, None, None)):
            return passed
    if Conversation(github, pull.number).state() == Sticky(pull.tip, "settled"):
        return DidNotRun("This commit has been measured.")
    return DidNotRun(
        f"The config says `blocking`, and this fork has not been measured. "
        f"{policy.how_to_approve(pull)} When that run is done, run this job again.",
        CouldNotRun.exit_code,
    )


def _runs_code(plan: Plan) -> bool:
    return any(not target.skip_reason for target in plan.targets)


class _Pipeline:
    def __init__(self, github: GitHub, event: Event, machine: Machine) -> None:
        self._github = github
        self._event = event
        self._machine = machine
        self._pull = github.get_pull(event.number)
        self._conversation = Conversation(github, event.number)
        self._remote = Remote(github, machine.storage.clone(github.repository))
        self._follow_up = FollowUp(github, self._remote, self._pull)
        self._watch = Watch(github, event, self._pull.tip)

    def run(self, keep: Callable[[Ran], None]) -> Ran | DidNotRun:
        # Asked again, since the head may have moved while the job waited.
        if reason := policy.objection(self._event, self._pull):
            return self._decline(reason)
        if self._pull.is_abandoned:
            self._follow_up.wind_up("was closed")
            return DidNotRun("This pull request was closed.")
        if self._watch.is_cancelled():
            return DidNotRun("Cancelled.")
        if self._event.command is None and (reason := self._nothing_new()):
            return DidNotRun(reason)
        plan = self._plan()
        if not isinstance(plan, Plan):
            return plan
        if (host := self._host()) is None:
            return self._decline(confinement.FORK_NEEDS_SANDBOX)
        return self._measure_and_publish(plan, host, keep)

    def _host(self) -> Host | None:
        """Return None for a fork that may not run on this machine."""
        if not self._pull.is_fork:
            return self._machine.host_for(self._event.repository)
        # Compiled code in a cache is run by later jobs, so a fork's is thrown away. Nor may a
        # fork leave lessons for later prompts, or see the kernels of other branches.
        scratch = self._machine.storage.scratch
        (cache := scratch / "cache").mkdir(exist_ok=True)
        host = replace(self._machine.host, cache=str(cache), memory=str(scratch / "own"))
        return confinement.resolve_for_fork(host)

    def _nothing_new(self) -> str | None:
        pull, state = self._pull, self._conversation.state()
        settled = state.sha if state and state.phase == "settled" else None
        if settled == pull.tip:
            return "This commit has been measured."
        if pull.is_merged and settled == pull.head.sha and not self._follow_up.pending:
            self._follow_up.delete_spent_branch()
            return "This pull request was merged with nothing on offer."
        merged = self._follow_up.merged_as(pull.tip)
        if merged and merged[1].sha == settled:
            text = sentence(pull.tip, f"#{merged[0].number} was merged")
            self._conversation.set_sticky(Sticky(pull.tip, "settled"), text)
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
            self._conversation.set_sticky(
                Sticky(self._pull.tip, "unsettled"), with_error(text, error)
            )
            raise
        if not command and self._pull.has_label(config.skip_label):
            return DidNotRun("This pull request has the skip label.")
        try:
            plan = planner.plan(config, command, self._follow_up.pending)
        except BadInput as error:
            if self._event.kind != "comment":
                raise
            return self._decline(with_error("Nothing was run. See `/kernelopt help`.", error))
        if plan.targets:
            return plan
        self._follow_up.wind_up("no longer changes a model")
        return self._decline("This pull request changes no model or kernel that kernelopt knows.")

    def _measure_and_publish(
        self, plan: Plan, host: Host, keep: Callable[[Ran], None]
    ) -> Ran | DidNotRun:
        identity = (self._event, self._pull.tip, plan)
        directory = RunDirectory(self._machine.storage.run(identity))
        status = Status(self._github, self._pull, blocking=plan.config.blocking)
        unpublished = None
        try:
            status.start_check(codec.digest(identity))
            result = self._measure(plan, host, directory, status)
            run = VerifiedRun(self._remote.local, self._pull.tip, result, directory.read_patch())
            unpublished = run.describe(STOPPED)
            keep(ran := Ran(result, unpublished, directory, plan.config.blocking))
            keep(ran := replace(ran, publication=run.describe(self._publish(run))))
            unpublished = ran.publication
            return replace(ran, status_failure=status.finish(result, ran.publication))
        except Stopped as stop:
            status.stop(str(stop), settled=isinstance(stop, Cancelled))
            return DidNotRun(f"{stop}.")
        except KeyboardInterrupt:
            status.interrupt(unpublished)
            raise
        except Exception as error:
            if unpublished:
                status.finish(result, unpublished)
            else:
                status.stop("Could not run", error=error)
            raise

    def _measure(self, plan: Plan, host: Host, directory: RunDirectory, status: Status) -> Result:
        def progress(text: str) -> None:
            self._machine.progress(text)
            self._watch.tick()

        earlier = directory.read_result() if directory.finished else None
        if earlier and not is_decided(earlier) and not self._machine.is_retry:
            shutil.rmtree(directory.path)  # a job that is run again deserves a new try
            directory.path.mkdir()
        elif earlier and not earlier.needs_regating:
            return finalize(directory, directory.read_job().host if directory.started else host)
        status.say_running(self._machine.job_url)
        if _runs_code(plan):
            host = confinement.resolve(host)
        with self._remote.local.export(self._pull.tip) as root:
            settings = plan.config.settings
            job = Job(str(root), plan.targets, settings, host, self._pull.tip, plan.reproduce)
            self._machine.engine(job, directory, progress)
        return finalize(directory, host)

    def _publish(self, run: VerifiedRun) -> Standing:
        standing = follow_up.attempt(
            lambda: follow_up.update(self._github, self._remote, self._watch.check(), run)
        )
        if standing.undelivered and (url := self._machine.job_url):
            hint = f"[The job]({url}) has the run directory as an artifact."
            return replace(standing, note=f"{standing.note} {hint}")
        return standing

    def _decline(self, reason: str) -> DidNotRun:
        policy.explain(self._github, self._event, reason)
        return DidNotRun(reason)

"""Runs one pull request's job, from its event to its published result.

Any step may be run twice: each looks at GitHub before it writes, and the engine resumes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelopt.bot import policy
from kernelopt.bot.events import Event
from kernelopt.bot.git.repository import GitError
from kernelopt.bot.github.api import Unavailable
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import BranchMoved, Remote
from kernelopt.bot.pipeline import confinement
from kernelopt.bot.pipeline.base import export_base
from kernelopt.bot.pipeline.finalize import finalize
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.pipeline.plan import Plan, Planner
from kernelopt.bot.pipeline.watch import Stopped, Watcher
from kernelopt.bot.policy import DidNotRun
from kernelopt.bot.publish import follow_up
from kernelopt.bot.publish.branch import OfferStatus
from kernelopt.bot.publish.conversation import Conversation, append_error, format_lead
from kernelopt.bot.publish.follow_up import FollowUp
from kernelopt.bot.publish.markers import Sticky
from kernelopt.bot.publish.status import Status
from kernelopt.bot.publish.verified_run import STOPPED, Publication, VerifiedRun, is_decided
from kernelopt.engine import optimize
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import Host, Job, Result
from kernelopt.engine.store.rundir import RunDirectory

OnResult = Callable[["Ran"], None]

# A job that fails with one of these may work if it is retried.
OUTAGES = (Unavailable, GitError, BranchMoved, OSError)


@dataclass(frozen=True)
class Ran:
    """This is the end of a job that has a result, whether or not it could be published."""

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


def run(
    github: GitHub, event: Event, machine: Machine, on_result: OnResult = lambda _: None
) -> Ran | DidNotRun:
    """Run the job. `on_result` gets the result before GitHub does, in case the job is killed."""
    with machine.storage.claim(machine.progress):
        return _Pipeline(github, event, machine).run(on_result)


def check_fork(github: GitHub, event: Event, machine: Machine) -> DidNotRun:
    """Under `blocking`, fail the job of a fork that is yet to be measured. This only reads."""
    pull = github.get_pull(event.number)
    if not pull.is_open or pull.draft:
        return policy.UNAPPROVED_FORK
    with machine.storage.claim(machine.progress):
        planner = Planner(Remote(github, machine.storage.clone(github.repository)), pull)
        config = planner.read_config(required=False)
        if not config or not config.blocking or pull.has_label(config.skip_label):
            return policy.UNAPPROVED_FORK
        if not planner.plan(config, None, None).runs_code:
            return policy.UNAPPROVED_FORK
    if Conversation(github, pull.number).read_state() == Sticky(pull.tip, "settled"):
        return DidNotRun("This commit has been measured.")
    return DidNotRun(
        f"The config says `blocking`, and this fork has not been measured. "
        f"{policy.explain_approval(pull)} When that run is done, run this job again.",
        CouldNotRun.exit_code,
    )


class _Pipeline:
    def __init__(self, github: GitHub, event: Event, machine: Machine) -> None:
        self._github = github
        self._event = event
        self._machine = machine
        self._pull = github.get_pull(event.number)
        self._conversation = Conversation(github, event.number)
        self._remote = Remote(github, machine.storage.clone(github.repository))
        self._follow_up = FollowUp(github, self._remote, self._pull)
        self._watcher = Watcher(github, event, self._pull.tip)
        self._decline = functools.partial(policy.decline, github, event)
        self._base: str | None = None  # the commit to compare with

    def run(self, on_result: OnResult) -> Ran | DidNotRun:
        # Asked again, since the head may have moved while the job waited.
        if declined := policy.check(self._github, self._event, self._pull):
            return declined
        if self._pull.is_abandoned:
            self._follow_up.clean_up("was closed")
            return DidNotRun("This pull request was closed.")
        if self._watcher.is_cancelled():
            return DidNotRun("Cancelled.")
        if self._event.command is None and (reason := self._explain_no_rerun()):
            return DidNotRun(reason)
        plan = self._plan()
        if not isinstance(plan, Plan):
            return plan
        machine, repository = self._machine, self._event.repository
        host = machine.host_for_fork() if self._pull.is_fork else machine.host_for(repository)
        if host is None:
            return self._decline(confinement.FORK_NEEDS_SANDBOX)
        return self._measure_and_publish(plan, host, on_result)

    def _explain_no_rerun(self) -> str | None:
        pull, state = self._pull, self._conversation.read_state()
        settled = state.sha if state and state.phase == "settled" else None
        if settled == pull.tip:
            return "This commit has been measured."
        if pull.is_merged and settled == pull.head.sha and not self._follow_up.pending:
            self._follow_up.delete_unused_branch()
            return "This pull request was merged with nothing on offer."
        if merged := self._follow_up.find_merged(pull.tip, verified_on=settled):
            self._conversation.say(pull.tip, "settled", f"#{merged.number} was merged")
            return "The follow-up was merged."
        return None

    def _plan(self) -> Plan | DidNotRun:
        planner = Planner(self._remote, self._pull)
        command, tip = self._event.command, self._pull.tip
        try:
            config = planner.read_config(required=command is not None)
        except BadInput as error:
            text = append_error(format_lead(tip, "The config on the base branch is wrong"), error)
            self._conversation.set_sticky(Sticky(tip, "unsettled"), text)
            raise
        if config is None:
            return DidNotRun("This pull request changes no Python file.")
        if not command and self._pull.has_label(config.skip_label):
            return DidNotRun("This pull request has the skip label.")
        if self._pull.is_merged and not config.search:
            return self._decline("This pull request is merged, and the search is turned off.")
        if config.compare and not self._pull.is_merged:
            self._base = planner.find_merge_base()
        try:
            plan = planner.plan(config, command, self._follow_up.pending)
        except BadInput as error:
            if self._event.kind != "comment":
                raise
            return self._decline(append_error("Nothing was run. See `/kernelopt help`.", error))
        if plan.targets:
            return plan
        self._follow_up.clean_up("no longer changes a model")
        return self._decline("This pull request changes no model or kernel that kernelopt knows.")

    def _measure_and_publish(self, plan: Plan, host: Host, on_result: OnResult) -> Ran | DidNotRun:
        identity = (self._event, self._pull.tip, plan)
        directory = RunDirectory(self._machine.storage.run(identity))
        status = Status(self._github, self._pull, blocking=plan.config.blocking)
        unpublished = None
        try:
            status.start_check(codec.digest(identity))
            result = self._measure(plan, host, directory, status)
            run = VerifiedRun(self._remote.local, self._pull.tip, result, directory.read_patch())
            unpublished = run.describe(STOPPED)
            on_result(ran := Ran(result, unpublished, directory, plan.config.blocking))
            on_result(ran := replace(ran, publication=run.describe(self._publish(run))))
            unpublished = ran.publication
            return replace(ran, status_failure=status.finish(result, ran.publication))
        except Stopped as stop:
            status.stop(str(stop), settled=stop.cancelled)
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
            self._watcher.poll()

        earlier = directory.read_result() if directory.finished else None
        if earlier and not is_decided(earlier) and not self._machine.is_retry:
            directory.clear()  # a job that is run again deserves a new try
        elif earlier and not earlier.needs_regating:
            return finalize(directory, directory.read_job().host if directory.started else host)
        status.say_running(self._machine.job_url)
        if plan.runs_code:
            host = confinement.resolve(host)
        repo, config, tip = self._remote.local, plan.config, self._pull.tip
        with (
            repo.export(tip) as root,
            export_base(repo, self._base if plan.runs_code else None, config.max_slowdown) as base,
        ):
            job = Job(str(root), plan.targets, config.settings, host, tip, plan.reproduce)
            post = functools.partial(status.say_compared, job_url=self._machine.job_url)
            optimize.run(replace(job, base=base, searches=config.search), directory, progress, post)
        return finalize(directory, host)

    def _publish(self, run: VerifiedRun) -> OfferStatus:
        offer = follow_up.attempt(
            lambda: follow_up.update(self._github, self._remote, self._watcher.check(), run)
        )
        if offer.undelivered and (url := self._machine.job_url):
            hint = f"[The job]({url}) has the run directory as an artifact."
            return replace(offer, note=f"{offer.note} {hint}")
        return offer

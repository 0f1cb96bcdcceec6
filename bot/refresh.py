"""Checks the default branch, and offers one pull request that refreshes what is stale there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.bot.discovery.targets import load_config
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.pipeline import confinement
from kernelopt.bot.pipeline.finalize import finalize
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.publish import follow_up
from kernelopt.bot.publish.branch import OfferBranch, OfferStatus
from kernelopt.bot.publish.markers import Offer, digest_all
from kernelopt.bot.publish.verified_run import MAX_SUMMARY_BYTES, STOPPED, VerifiedRun, format_intro
from kernelopt.engine import check, optimize, refresh
from kernelopt.engine.check import Checked, Checkup, Status
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import Result
from kernelopt.engine.report.sections import render_prose, render_table
from kernelopt.engine.store.rundir import RunDirectory

OnResult = Callable[["RefreshResult"], None]

TITLE = "Refresh stale kernel replacements"

_WAITING = "The open refresh is for another kind of GPU, so this one waits its turn."


@dataclass(frozen=True)
class RefreshResult:
    status: Status
    note: str
    summary: str  # Markdown
    pull: Pull | None
    directory: RunDirectory | None
    exit_code: int


def run(github: GitHub, machine: Machine, on_result: OnResult) -> RefreshResult:
    """Run the job. `on_result` gets the result before GitHub does, in case the job is killed."""
    with machine.storage.claim(machine.progress):
        return _Refresh(github, machine, on_result).run()


class _Refresh:
    def __init__(self, github: GitHub, machine: Machine, on_result: OnResult) -> None:
        self._github, self._machine, self._on_result = github, machine, on_result
        self._remote = Remote(github, machine.storage.clone(github.repository))
        self._base = self._remote.find_default_branch()
        self._tip = self._remote.fetch(f"refs/heads/{self._base}", "base")
        self._config = load_config(self._remote.local, self._tip)
        self._host = machine.host_for(github.repository)
        self._directory: RunDirectory | None = None
        self._run: VerifiedRun | None = None

    def run(self) -> RefreshResult:
        with self._remote.local.export(self._tip) as root:
            checkup = check.run(root, self._config, self._host, self._machine.progress)
            if checkup.targets:  # with nothing to run, no sandbox is needed
                self._host = confinement.resolve(self._host)
            self._on_result(self._describe(checkup, OfferStatus()))
            return self._describe(checkup, self._respond(root, checkup))

    def _describe(self, checkup: Checkup, status: OfferStatus) -> RefreshResult:
        verdict = f"Its replacements are {checkup.status}" if checkup.targets else "No replacements"
        note = format_intro(self._tip, verdict, status)
        rows = [(checked.name, checked.status, checked.reason) for checked in checkup.targets]
        parts = [note, render_table(("Target", "Status", "Why"), rows)]
        if self._run:
            parts.append(self._run.render(status, MAX_SUMMARY_BYTES))
        elif checkup.targets:
            parts += map(render_prose, confinement.list_notes(self._host))
        exit_code = checkup.exit_code if self._config.blocking else 0
        if status.failure:  # nobody reads the summary of a scheduled job that passed
            exit_code = CouldNotRun.exit_code
        summary = "\n\n".join(filter(None, parts))
        return RefreshResult(checkup.status, note, summary, status.pull, self._directory, exit_code)

    def _respond(self, root: Path, checkup: Checkup) -> OfferStatus:
        branch = self._read_branch()
        stale = [checked for checked in checkup.targets if checked.stale]
        if _is_for_another_gpu(branch, checkup):
            return OfferStatus(_WAITING if stale else "")
        if not stale:
            if any(c.status == "undecided" and not c.is_for_another_card for c in checkup.targets):
                return branch.warn_if_outdated()
            return branch.withdraw(f"this GPU finds nothing to refresh on {self._tip}")
        refusals = [branch.find_refusal(self._make_offer(checkup, [each])) for each in stale]
        if not (chosen := [c for c, refusal in zip(stale, refusals, strict=True) if not refusal]):
            closed = max(pull.number for pull in refusals if pull)
            return OfferStatus(f"No refresh is offered again, since #{closed} was closed.")
        if branch.pending == self._make_offer(checkup, chosen):
            return OfferStatus("The open refresh is up to date.")
        return self._search_and_offer(root, checkup, chosen)

    def _search_and_offer(self, root: Path, checkup: Checkup, chosen: list[Checked]) -> OfferStatus:
        job = refresh.job(root, self._config, self._host, checkup, chosen)
        path = self._machine.storage.run((self._github.repository, "refresh"))
        self._directory = directory = RunDirectory(path)
        directory.clear()
        optimize.run(replace(job, head_sha=self._tip), directory, self._machine.progress)
        result = finalize(directory, self._host)
        self._run = run = VerifiedRun(self._remote.local, self._tip, result, directory.read_patch())
        self._on_result(self._describe(checkup, STOPPED))
        return follow_up.attempt(lambda: self._propose(run, checkup, chosen))

    def _propose(self, run: VerifiedRun, checkup: Checkup, chosen: list[Checked]) -> OfferStatus:
        branch = self._read_branch()  # a person may have closed it during the search
        if _is_for_another_gpu(branch, checkup):
            return OfferStatus(_WAITING, undelivered=True)
        if not run.patch:
            return branch.warn_if_outdated()
        footer = (
            f"`kernelopt check` found these stale on {self._tip}. "
            "Close this without merging, and it is not offered again until torch changes."
        )
        refreshed = [each for each in chosen if _is_refreshed(each, run.result)]
        offer = self._make_offer(checkup, refreshed)
        return branch.propose(run.commit, TITLE, run.render_follow_up(footer), offer)

    def _read_branch(self) -> OfferBranch:
        return OfferBranch(self._github, self._remote, "refresh", self._base, self._tip)

    def _make_offer(self, checkup: Checkup, chosen: list[Checked]) -> Offer:
        """Identify an offer by what is stale under which torch, which needs no search."""
        here = checkup.environment
        versions = (here.torch, here.triton) if here else None
        stale = [(s.target, s.folder, s.files, versions) for c in chosen if (s := c.stale)]
        return Offer(self._tip, changes=digest_all(stale), card=_digest_gpu(checkup))


def _is_for_another_gpu(branch: OfferBranch, checkup: Checkup) -> bool:
    offer = branch.pending
    return bool(checkup.targets and offer and offer.card not in ("", _digest_gpu(checkup)))


def _digest_gpu(checkup: Checkup) -> str:
    return codec.digest(checkup.environment and checkup.environment.gpu)


def _is_refreshed(checked: Checked, result: Result) -> bool:
    """Return False for a target that could not be run, so that it is tried again next time."""
    names = {*(t.name for t in result.improved), *(retired.target for retired in result.retired)}
    return checked.name in names

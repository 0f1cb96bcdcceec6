"""A check of the default branch, and the one pull request that refreshes what is stale there."""

import shutil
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
from kernelopt.bot.publish.branch import OfferBranch, Proposal, Standing
from kernelopt.bot.publish.markers import Offer, digests
from kernelopt.bot.publish.verified_run import (
    JOB_SUMMARY_LIMIT,
    REPORT_LIMIT,
    STOPPED,
    VerifiedRun,
    introduce,
)
from kernelopt.engine import refresh, report
from kernelopt.engine.check import Checked, Checkup, Status
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import Result
from kernelopt.engine.report.sections import render_prose, render_table
from kernelopt.engine.store.rundir import RunDirectory

TITLE = "Refresh stale kernel replacements"

_WAITS = "The open refresh is for another kind of GPU, so this one waits its turn."


@dataclass(frozen=True)
class Upshot:
    status: Status
    note: str
    summary: str  # Markdown
    pull: Pull | None
    directory: RunDirectory | None
    exit_code: int


def run(github: GitHub, machine: Machine, keep: Callable[[Upshot], None]) -> Upshot:
    """`keep` gets the result before GitHub does, in case the job does not live to return it."""
    with machine.storage.claim(machine.progress):
        return _Refresh(github, machine, keep).run()


class _Refresh:
    def __init__(self, github: GitHub, machine: Machine, keep: Callable[[Upshot], None]) -> None:
        self._github, self._machine, self._keep = github, machine, keep
        self._remote = Remote(github, machine.storage.clone(github.repository))
        self._base = self._remote.default_branch()
        self._tip = self._remote.fetch(f"refs/heads/{self._base}", "base")
        self._config = load_config(self._remote.local, self._tip)
        self._host = machine.host_for(github.repository)
        self._directory: RunDirectory | None = None
        self._run: VerifiedRun | None = None

    def run(self) -> Upshot:
        with self._remote.local.export(self._tip) as root:
            checkup = self._machine.checker(root, self._config, self._host, self._machine.progress)
            if checkup.targets:  # with nothing to run, no sandbox is needed
                self._host = confinement.resolve(self._host)
            self._keep(self._describe(checkup, Standing()))
            return self._describe(checkup, self._respond(root, checkup))

    def _describe(self, checkup: Checkup, standing: Standing) -> Upshot:
        verdict = f"Its replacements are {checkup.status}" if checkup.targets else "No replacements"
        note = introduce(self._tip, verdict, standing)
        rows = [(checked.name, checked.status, checked.reason) for checked in checkup.targets]
        parts = [note, render_table(("Target", "Status", "Why"), rows)]
        if self._run:
            parts.append(self._run.render(standing, JOB_SUMMARY_LIMIT))
        elif checkup.targets:
            parts += map(render_prose, confinement.notes(self._host))
        exit_code = checkup.exit_code if self._config.blocking else 0
        if standing.failure:  # nobody reads the summary of a scheduled job that passed
            exit_code = CouldNotRun.exit_code
        summary = "\n\n".join(filter(None, parts))
        return Upshot(checkup.status, note, summary, standing.pull, self._directory, exit_code)

    def _respond(self, root: Path, checkup: Checkup) -> Standing:
        branch = self._read_branch()
        stale = [checked for checked in checkup.targets if checked.stale]
        if _is_another_cards(branch, checkup):
            return Standing(_WAITS if stale else "")
        if not stale:
            if any(c.status == "undecided" and not c.is_for_another_card for c in checkup.targets):
                return branch.warn_if_outdated()
            return branch.withdraw(f"this GPU finds nothing to refresh on {self._tip}")
        refusals = [branch.refusal(self._offer(checkup, [each])) for each in stale]
        if not (chosen := [c for c, refusal in zip(stale, refusals, strict=True) if not refusal]):
            closed = max(pull.number for pull in refusals if pull)
            return Standing(f"No refresh is offered again, since #{closed} was closed.")
        if branch.pending == self._offer(checkup, chosen):
            return Standing("The open refresh is up to date.")
        return self._search_and_offer(root, checkup, chosen)

    def _search_and_offer(self, root: Path, checkup: Checkup, chosen: list[Checked]) -> Standing:
        job = refresh.job(root, self._config, self._host, checkup, chosen)
        path = self._machine.storage.run((self._github.repository, "refresh"))
        shutil.rmtree(path)
        path.mkdir()
        self._directory = directory = RunDirectory(path)
        self._machine.engine(replace(job, head_sha=self._tip), directory, self._machine.progress)
        result = finalize(directory, self._host)
        self._run = run = VerifiedRun(self._remote.local, self._tip, result, directory.read_patch())
        self._keep(self._describe(checkup, STOPPED))
        return follow_up.attempt(lambda: self._propose(run, checkup, chosen))

    def _propose(self, run: VerifiedRun, checkup: Checkup, chosen: list[Checked]) -> Standing:
        branch = self._read_branch()  # a person may have closed it during the search
        if _is_another_cards(branch, checkup):
            return Standing(_WAITS, undelivered=True)
        if not run.patch:
            return branch.warn_if_outdated()
        intro = (
            f"`kernelopt check` found these stale on {self._tip}. "
            "Close this without merging, and it is not offered again until torch changes."
        )
        body = f"{report.render(run.result, limit=REPORT_LIMIT)}\n{intro}"
        offer = self._offer(checkup, [each for each in chosen if _is_mended(each, run.result)])
        return branch.propose(Proposal(run.commit, TITLE, body, offer))

    def _read_branch(self) -> OfferBranch:
        return OfferBranch(self._github, self._remote, "refresh", self._base, self._tip)

    def _offer(self, checkup: Checkup, chosen: list[Checked]) -> Offer:
        """It is known by what is stale, and under which torch, so no search is needed to tell."""
        here = checkup.environment
        versions = (here.torch, here.triton) if here else None
        stale = [(s.target, s.folder, s.files, versions) for c in chosen if (s := c.stale)]
        return Offer(self._tip, changes=digests(stale), card=_card(checkup))


def _is_another_cards(branch: OfferBranch, checkup: Checkup) -> bool:
    offer = branch.pending
    return bool(checkup.targets and offer and offer.card not in ("", _card(checkup)))


def _card(checkup: Checkup) -> str:
    return codec.digest(checkup.environment and checkup.environment.gpu)


def _is_mended(checked: Checked, result: Result) -> bool:
    """One that could not be run gets another try next time."""
    names = {*(t.name for t in result.improved), *(retired.target for retired in result.retired)}
    return checked.name in names

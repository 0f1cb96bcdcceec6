"""Do the replacements in a checkout still apply, pass and win?"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from kernelopt.engine import folders
from kernelopt.engine.checkout import Checkout
from kernelopt.engine.client import WorkerFailed
from kernelopt.engine.clock import Clock, OutOfTime
from kernelopt.engine.config import Config
from kernelopt.engine.confirm import confirm
from kernelopt.engine.crew import Crew, hire
from kernelopt.engine.evaluate import Evaluator
from kernelopt.engine.evidence import Capture
from kernelopt.engine.journal import Journal
from kernelopt.engine.manifest import Entry
from kernelopt.engine.plan import Region
from kernelopt.engine.protocol import CaptureModel, Describe, LoadPatched
from kernelopt.engine.types import SCHEMA, Environment, Host, Settings, Stale, Target, Verdict
from kernelopt.engine.workspace import Workspace, open_workspace

Status = Literal["current", "stale", "undecided"]

_EXIT_CODES: dict[Status, int] = {"current": 0, "undecided": 3, "stale": 1}  # the worst is last


@dataclass(frozen=True)
class Checked:
    name: str
    folder: str
    status: Status
    reason: str
    target: Target
    stale: Stale | None = None  # set if this card may refresh it
    is_for_another_card: bool = False
    gpus: tuple[str, ...] = ()  # that its replacements were made on


@dataclass(frozen=True)
class Checkup:
    targets: tuple[Checked, ...]
    environment: Environment | None = None  # None when no worker was started
    schema: int = SCHEMA

    @property
    def status(self) -> Status:
        statuses = (target.status for target in self.targets)
        return max(statuses, key=list(_EXIT_CODES).index, default="current")

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]


class _Concluded(Exception):
    def __init__(self, status: Status, reason: str, *, by_a_gate: bool = False) -> None:
        super().__init__(reason)
        self.status, self.by_a_gate = status, by_a_gate


def run(root: Path, config: Config, host: Host, progress: Callable[[str], None]) -> Checkup:
    clock, checkout, results = Clock(config.settings.budget_s, progress), Checkout(root), []
    configured = {target.name: target for target in config.targets}
    with open_workspace(root, host, clock) as workspace:
        checker = _Checker(workspace, config.settings)
        for folder in folders.find(checkout):
            by_target = defaultdict(list)
            for entry in folders.entries_in(checkout, folder):
                by_target[entry.target.name].append(entry)
            for name, entries in by_target.items():
                clock.say(f"checking {name}")
                target = configured.get(name, entries[-1].target)
                results.append(checker.check(target, folder, entries))
    return Checkup(tuple(results), checker.here)


class _Checker:
    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace, self._settings = workspace, settings
        self.here: Environment | None = None

    def check(self, target: Target, folder: PurePosixPath, entries: list[Entry]) -> Checked:
        conclusion = self._conclude(target, folder, entries)
        status, reason = conclusion.status, str(conclusion)
        gpus = tuple(sorted({entry.gpu or "a CPU" for entry in entries}))
        checked = Checked(target.name, str(folder), status, reason, target, gpus=gpus)
        if self.here is None:
            return checked
        if not (files := tuple(entry.file for entry in entries if entry.gpu == self.here.gpu)):
            return replace(checked, is_for_another_card=True)
        stale = Stale(target.name, str(folder), self.here.gpu, files, reason, conclusion.by_a_gate)
        return replace(checked, stale=stale) if status == "stale" else checked

    def _conclude(self, target: Target, folder: PurePosixPath, entries: list[Entry]) -> _Concluded:
        workspace = self._workspace
        try:
            with hire(workspace) as crew:
                self.here = self.here or crew.runner.ask(Describe())
                if folders.is_gone(target, Checkout(workspace.root).read):
                    return _Concluded("stale", f"{target.name} no longer exists")
                entries = _for_this_machine(entries, self.here)
                gain = _regate(workspace, self._settings, crew, target, folder, entries)
                return _Concluded("current", gain)
        except _Concluded as concluded:
            return concluded
        except WorkerFailed as failure:
            status: Status = "stale" if self.here and failure.kind == "input" else "undecided"
            return _Concluded(status, f"it does not run: {failure}")
        except OutOfTime as error:
            return _Concluded("undecided", str(error))


def _for_this_machine(entries: list[Entry], here: Environment) -> list[Entry]:
    """Those for other kinds of GPU live beside ours, and only such a GPU can judge them."""
    alike = [entry for entry in entries if entry.capability == here.capability]
    ours = [entry for entry in alike if entry.gpu == here.gpu] or alike
    for entry in ours or entries:
        if not entry.is_for_versions(here):
            was = f"{entry.file} was verified for torch {entry.torch} with triton {entry.triton}"
            raise _Concluded("stale", f"{was}, and this is {here.torch} with {here.triton}")
    if not ours:
        has = here.gpu or "no GPU"
        raise _Concluded("undecided", f"it is for {entries[0].gpu}, and this machine has {has}")
    return ours


def _regate(
    workspace: Workspace,
    settings: Settings,
    crew: Crew,
    target: Target,
    folder: PurePosixPath,
    entries: list[Entry],
) -> str:
    root = workspace.root
    crew.confirmer.start()
    capture = _capture(crew, root, target)
    journal = Journal(workspace.private / "journal.jsonl")
    journal.begin(f"{folder}:{target.name}")
    evaluator = Evaluator(target.name, capture, crew, journal)
    for entry in entries:
        region = _region(capture, entry)
        if not (candidate := folders.candidate_of(Checkout(root), folder, entry)):
            raise _Concluded("stale", f"{entry.file} is missing")
        for _, trial in evaluator.screen(region, [candidate], lambda: float("inf")):
            _require(trial.verdict or evaluator.examine(region, candidate).verdict, entry.file)
    crew.end_search()
    request = LoadPatched(str(root), target, str(root / folder))
    files, least = [entry.file for entry in entries], settings.min_speedup
    confirmation = confirm(
        crew.confirmer, workspace.clock, capture.environment, request, files, least
    )
    _require(confirmation.model, "the model")
    _require(confirmation.performance, "the model")
    return confirmation.performance.reason


def _capture(crew: Crew, root: Path, target: Target) -> Capture:
    capture = crew.runner.set_up(CaptureModel(str(root), target))
    if capture.too_large:
        raise _Concluded("undecided", f"there is no GPU, and {capture.too_large}")
    return capture.competing()


def _region(capture: Capture, entry: Entry) -> Region:
    if served := folders.regions_served(entry, capture):
        return served[0]
    kin = any(region.family == entry.family for region in capture.regions)
    change = "has other shapes or types now" if kin else "is no longer part of the model"
    what = f"{' + '.join(entry.replaces)} {change} ({capture.inputs})"
    raise _Concluded("stale", f"{entry.file} no longer applies: {what}")


def _require(verdict: Verdict | None, subject: str) -> None:
    if verdict and not verdict.passed:
        status: Status = "stale" if verdict.status == "failed" else "undecided"
        raise _Concluded(
            status, f"{subject}: the {verdict.name} gate: {verdict.reason}", by_a_gate=True
        )

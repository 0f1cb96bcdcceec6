"""Checks that a checkout's replacements still apply and pass the gates, and its edits apply."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from kernelopt.engine.backends.graph.drafts import read_choice
from kernelopt.engine.backends.handwritten.edits import guards, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamper
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.backends.inductor.capturing import capture_model
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.backends.inductor.staged import StagedModel
from kernelopt.engine.config import Config
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.matches import Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Region
from kernelopt.engine.core.protocol import Describe, LoadPatched
from kernelopt.engine.core.types import SCHEMA, Environment, Host, Settings, Stale, Target
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import WorkerPool, open_pool
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.replacements import folders, scaffold
from kernelopt.engine.replacements.manifest import FOLDER, AnyEntry, Entry, RewriteEntry
from kernelopt.engine.search.confirm import confirm
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.store.checkout import Checkout, walk_source_folders
from kernelopt.engine.store.journal import Journal

Status = Literal["current", "stale", "undecided"]

_EXIT_CODES: dict[Status, int] = {"current": 0, "undecided": 3, "stale": 1}  # the worst is last


@dataclass(frozen=True)
class Checked:
    name: str
    folder: str  # for a kernel's edits, the file that holds them
    status: Status
    reason: str
    target: Target
    stale: Stale | None = None  # set if this GPU may refresh it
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
            for entry in folders.all_entries_in(checkout, folder):
                by_target[entry.target.name].append(entry)
            for name, entries in by_target.items():
                clock.say(f"checking {name}")
                target = configured.get(name, entries[-1].target)
                results.append(checker.check(target, folder, entries))
        results += _find_orphans(checkout)
        commands = [line for target in config.targets for line in target.commands]
        results += checker.check_edits(checkout, commands)
    return Checkup(tuple(results), checker.here)


def _find_orphans(checkout: Checkout) -> Iterator[Checked]:
    """Find the folders that lost their data. They apply nowhere, so any machine may refresh."""
    for folder, names in walk_source_folders(checkout.root):
        files = tuple(name for name in names if name.endswith(".py"))
        if folder.name == FOLDER and files and not folders.has_data(checkout, folder):
            name = str(folder)
            reason = "it has no targets/*.json or manifest.json, so none of its kernels applies"
            kernels = tuple(file for file in files if file not in scaffold.TOP_LEVEL)
            stale = Stale(name, name, None, kernels, reason)
            yield Checked(name, name, "stale", reason, Target(name, name), stale)


class _Checker:
    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace, self._settings = workspace, settings
        self.here: Environment | None = None

    def check(self, target: Target, folder: PurePosixPath, entries: list[AnyEntry]) -> Checked:
        conclusion = self._conclude(target, folder, entries)
        status, reason = conclusion.status, str(conclusion)
        gpus = tuple(sorted({entry.gpu or "a CPU" for entry in entries}))
        checked = Checked(target.name, str(folder), status, reason, target, gpus=gpus)
        if self.here is None:
            return checked
        ours = (entry.file for entry in entries if entry.gpu == self.here.gpu)
        if not (files := tuple(dict.fromkeys(ours))):
            return replace(checked, is_for_another_card=True)
        stale = Stale(target.name, str(folder), self.here.gpu, files, reason, conclusion.by_a_gate)
        return replace(checked, stale=stale) if status == "stale" else checked

    def check_edits(self, checkout: Checkout, commands: Sequence[str]) -> list[Checked]:
        by_folder, findings = defaultdict(list), list[Finding]()
        for path in guards.find_edited_files(checkout.root):
            if guards.read(checkout, path):
                by_folder[PurePosixPath(path).parent].append(path)
        for paths in by_folder.values():  # in one process, their modules' names could clash
            with contextlib.closing(Worker(self._workspace)) as worker:
                with ignoring("describing the machine", WorkerFailed, OutOfTime):
                    self._describe(worker)
                for path in paths:
                    self._workspace.clock.say(f"checking the edits in {path}")
                    stamper = Stamper(worker, checkout, path, staleness.guess_home(path, commands))
                    findings += staleness.judge(stamper, lambda: self._describe(worker))
        checked = (self._checked(finding) for finding in findings)
        return list({(c.name, c.folder, c.reason, c.gpus): c for c in checked}.values())

    def _describe(self, worker: Worker) -> Environment:
        self.here = self.here or worker.ask(Describe())
        return self.here

    def _checked(self, finding: Finding) -> Checked:
        guard, target, reason = finding.guard, finding.target, finding.reason
        reason = f"the edit in {guard.path}:{guard.function}: {reason}"
        stale = Stale(target.name, guard.path, guard.gpu, (guard.path,), reason, kind=guard.kind)
        is_elsewhere = self.here is not None and self.here.gpu != guard.gpu
        return Checked(
            *(target.name, guard.path, finding.status, reason, target),
            stale=stale if finding.is_removable else None,
            is_for_another_card=is_elsewhere and not finding.is_removable,
            gpus=(guard.gpu or "a CPU",),
        )

    def _conclude(
        self, target: Target, folder: PurePosixPath, entries: list[AnyEntry]
    ) -> _Concluded:
        workspace = self._workspace
        try:
            with open_pool(workspace) as pool:
                here, checkout = self._describe(pool.runner), Checkout(workspace.root)
                if folders.is_gone(target, checkout.read):
                    return _Concluded("stale", f"{target.name} no longer exists")
                _require_files(checkout, folder, entries)
                if not any(entry.is_for_gpu(here) for entry in entries):
                    _require_activation(checkout, folder)
                entries = _select_for_machine(entries, here)
                gain = _regate(workspace, self._settings, pool, target, folder, entries)
                return _Concluded("current", gain)
        except _Concluded as concluded:
            return concluded
        except WorkerFailed as failure:
            status: Status = "stale" if self.here and failure.kind == "input" else "undecided"
            return _Concluded(status, f"it does not run: {failure}")
        except OutOfTime as error:
            return _Concluded("undecided", str(error))


def _require_files(checkout: Checkout, folder: PurePosixPath, entries: list[AnyEntry]) -> None:
    if missing := folders.find_missing_runtime(checkout, folder, entries):
        reason = f"{missing[0]} is missing, so the folder cannot apply its replacements"
        raise _Concluded("stale", reason, by_a_gate=True)
    for entry in entries:
        if missing := folders.find_missing_kernels(checkout, folder, entry):
            # A refresh would take a rewrite for applied, and not search its match again.
            is_rewrite = isinstance(entry, RewriteEntry)
            raise _Concluded("stale", f"{missing[0]} is missing", by_a_gate=is_rewrite)


def _require_activation(checkout: Checkout, folder: PurePosixPath) -> None:
    """Stand in for gate 3 where that cannot run."""
    if not folders.find_activators(checkout, folder):
        raise _Concluded("stale", "nothing activates the folder", by_a_gate=True)


def _select_for_machine(entries: list[AnyEntry], here: Environment) -> list[AnyEntry]:
    """Return the entries for this kind of GPU. Only another kind can judge the others."""
    alike = [entry for entry in entries if entry.is_for_gpu(here)]
    ours = [entry for entry in alike if entry.gpu == here.gpu] or alike
    for entry in ours or entries:
        if not entry.is_for_versions(here):
            was = f"{entry.name} was verified for torch {entry.torch} with triton {entry.triton}"
            raise _Concluded("stale", f"{was}, and this is {here.torch} with {here.triton}")
    if not ours:
        has = here.gpu or "no GPU"
        raise _Concluded("undecided", f"it is for {entries[0].gpu}, and this machine has {has}")
    return ours


def _regate(
    workspace: Workspace,
    settings: Settings,
    pool: WorkerPool,
    target: Target,
    folder: PurePosixPath,
    entries: list[AnyEntry],
) -> str:
    """Put the entries through the four gates, and return what gate 4 measured."""
    root, checkout = workspace.root, Checkout(workspace.root)
    pool.confirmer.start()
    capture = capture_model(pool.runner, checkout, target).with_library_regions()
    if capture.too_large:
        raise _Concluded("undecided", f"there is no GPU, and {capture.too_large}")
    journal = Journal(workspace.private / "journal.jsonl")
    journal.begin(f"{folder}:{target.name}")
    context = SearchContext(workspace, settings, journal, target, pool, capture.environment)
    evaluator, files = Evaluator(context), dict[str, tuple[Any, Any]]()
    rewrites = {entry.name: entry for entry in folders.rewrites_in(checkout, folder)}
    for match in [_find_match(capture, it) for it in entries if isinstance(it, RewriteEntry)]:
        applied = rewrites[match.applied or ""]
        _require_files(checkout, folder, [applied])
        files[applied.name] = read_choice(evaluator, checkout, folder, capture, applied, match)
    everyones = folders.entries_in(checkout, folder)
    for region in [_find_region(capture, it) for it in entries if isinstance(it, Entry)]:
        # Two follow-ups may each have brought an entry for one region. The first is what runs.
        entry = next(it for it in everyones if region in folders.regions_served(it, capture))
        _require_files(checkout, folder, [entry])
        site = RegionSite(region, capture, settings.max_memory_growth)
        candidate = folders.candidate_of(checkout, folder, entry)
        assert candidate
        files[entry.name] = (site, candidate)
        evaluator.screen(site, [candidate])  # here, a compiler that dies is no verdict on it
    request = LoadPatched(str(root), target, str(root / folder), adds_rewrites=bool(rewrites))
    staged = StagedModel(evaluator, files, checkout, request)
    confirmation = confirm(staged, settings, workspace.clock)
    if gate := confirmation.stopped_at:
        subject = "the model" if staged.refused is None else [*files][staged.refused]
        status: Status = "stale" if gate.status == "failed" else "undecided"
        raise _Concluded(status, f"{subject}: the {gate.name} gate: {gate.reason}", by_a_gate=True)
    return confirmation.performance.reason


def _find_match(capture: Capture, entry: RewriteEntry) -> Match:
    kin = [it for match in capture.matches for it in match.cases if it.guard == entry.guard]
    for match in kin:
        is_shadowed = match.applied and entry.serves(match.guard, match.sizes)
        if match.applied == entry.name or is_shadowed:
            return match
    change = "has other shapes now" if kin else "is no longer part of the model"
    what = f"what {entry.rule} matched at {', '.join(entry.sources)} {change} ({capture.inputs})"
    raise _Concluded("stale", f"{entry.name} no longer applies: {what}")


def _find_region(capture: Capture, entry: Entry) -> Region:
    if served := folders.regions_served(entry, capture):
        return served[0]
    kin = any(region.family == entry.family for region in capture.regions)
    change = "has other shapes or types now" if kin else "is no longer part of the model"
    what = f"{' + '.join(entry.replaces)} {change} ({capture.inputs})"
    raise _Concluded("stale", f"{entry.name} no longer applies: {what}")

"""Do the replacements in a checkout still apply, pass and win?"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from kernelopt.engine import manifest, patch
from kernelopt.engine.checkout import Checkout
from kernelopt.engine.client import WorkerFailed
from kernelopt.engine.clock import Clock, OutOfTime
from kernelopt.engine.confirm import confirm
from kernelopt.engine.crew import Crew, hire
from kernelopt.engine.evaluate import Evaluator
from kernelopt.engine.evidence import Capture
from kernelopt.engine.journal import Journal
from kernelopt.engine.manifest import Entry
from kernelopt.engine.plan import Candidate, LaunchPlan, Region
from kernelopt.engine.protocol import CaptureModel, Describe, LoadPatched
from kernelopt.engine.types import SCHEMA, Environment, Host, Settings, Target, Verdict
from kernelopt.engine.workspace import Workspace, open_workspace

Status = Literal["current", "stale", "undecided"]


@dataclass(frozen=True)
class Checked:
    name: str
    folder: str
    status: Status
    reason: str


@dataclass(frozen=True)
class Checkup:
    targets: tuple[Checked, ...]
    schema: int = SCHEMA

    @property
    def exit_code(self) -> int:
        statuses = {target.status for target in self.targets}
        return 1 if "stale" in statuses else 3 if "undecided" in statuses else 0


class _Concluded(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def run(root: Path, settings: Settings, host: Host, progress: Callable[[str], None]) -> Checkup:
    clock, results = Clock(settings.budget_s, progress), []
    with open_workspace(root, host, clock) as workspace:
        for folder in _folders(root):
            by_target = defaultdict(list)
            for entry in patch.entries_in(Checkout(root), folder):
                by_target[entry.target.name].append(entry)
            for name, entries in by_target.items():
                clock.say(f"checking {name}")
                status, reason = _check(workspace, settings, folder, entries)
                results.append(Checked(name, str(folder), status, reason))
    return Checkup(tuple(results))


def _folders(root: Path) -> Iterator[PurePosixPath]:
    for parent, children, files in os.walk(root):
        hidden = (name for name in children if name.startswith(".") or name == "site-packages")
        children[:] = sorted(set(children) - set(hidden))
        is_run = "patch.json" in files and "job.json" in files
        if is_run:  # it holds a patch that was never applied
            children.clear()
        if Path(parent).name == manifest.FOLDER and manifest.FILE in files:
            yield PurePosixPath(Path(parent).relative_to(root).as_posix())


def _check(
    workspace: Workspace, settings: Settings, folder: PurePosixPath, entries: list[Entry]
) -> tuple[Status, str]:
    try:
        with hire(workspace) as crew:
            entries = _for_this_machine(entries, crew.runner.ask(Describe()))
            return "current", _regate(workspace, settings, crew, folder, entries)
    except _Concluded as concluded:
        return concluded.status, str(concluded)
    except WorkerFailed as failure:
        return "stale" if failure.kind == "input" else "undecided", f"it does not run: {failure}"
    except OutOfTime as error:
        return "undecided", str(error)


def _for_this_machine(entries: list[Entry], here: Environment) -> list[Entry]:
    """Those for other kinds of GPU live beside ours, and only such a GPU can judge them."""
    ours = [entry for entry in entries if entry.capability == here.capability]
    for entry in ours or entries:
        if (entry.torch, entry.triton) != (here.torch, here.triton):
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
    folder: PurePosixPath,
    entries: list[Entry],
) -> str:
    root, target = workspace.root, entries[0].target
    crew.confirmer.start()
    capture = _capture(crew, root, target)
    journal = Journal(workspace.private / "journal.jsonl")
    journal.begin(f"{folder}:{target.name}")
    evaluator = Evaluator(target.name, capture, crew, journal)
    for entry in entries:
        region, source = _region(capture, entry), Checkout(root).read(str(folder / entry.file))
        if source is None:
            raise _Concluded("stale", f"{entry.file} is missing")
        plan = LaunchPlan(source.decode(errors="replace"), entry.plan.steps, entry.plan.scratch)
        candidate = Candidate(plan, "manifest", entry.description)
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
    if not (root / target.path).is_file():
        raise _Concluded("stale", f"{target.path} no longer exists")
    capture = crew.runner.set_up(CaptureModel(str(root), target))
    if capture.too_large:
        raise _Concluded("undecided", f"there is no GPU, and {capture.too_large}")
    return capture


def _region(capture: Capture, entry: Entry) -> Region:
    for region in capture.regions:
        if region.guard == entry.guard and entry.admits(region.sizes):
            return region
    kin = any(region.family == entry.family for region in capture.regions)
    change = "has other shapes or types now" if kin else "is no longer part of the model"
    what = f"{' + '.join(entry.replaces)} {change} ({capture.inputs})"
    raise _Concluded("stale", f"{entry.file} no longer applies: {what}")


def _require(verdict: Verdict | None, subject: str) -> None:
    if verdict and not verdict.passed:
        status: Status = "stale" if verdict.status == "failed" else "undecided"
        raise _Concluded(status, f"{subject}: the {verdict.name} gate: {verdict.reason}")

"""This module optimizes one problem, and then times it anew, free of selection bias."""

import logging
import os
import statistics
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine import optimize
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.protocol import LoadPatched, TimeBesideOptions
from kernelopt.engine.core.types import Host, Job, Result, Settings
from kernelopt.engine.gates import performance
from kernelopt.engine.kernelbench.precision import restate
from kernelopt.engine.kernelbench.problems import Problem
from kernelopt.engine.kernelbench.table import Row
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.search.confirm import time_model
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import RunDirectory

log = logging.getLogger(__name__)

INDUCTORS_TUNER = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}
MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True, "triton.cudagraphs": True}


@dataclass(frozen=True)
class Setup:
    """A setup holds what all problems of a sweep have in common."""

    settings: Settings
    host: Host
    runs: Path
    commit: str
    times_tuner: bool
    precision: str


@dataclass(frozen=True)
class Measured:
    row: Row
    needs_rerun: bool  # it ran out of memory or crashed, perhaps because of other problems
    used_algebra: bool = False


def measure(problem: Problem, setup: Setup) -> Measured:
    """Measure a problem, resuming from its run directory. A win by algebra is repeated without."""
    measured = _measure(problem, setup, RunDirectory(locate_run(problem, setup)))
    row = measured.row
    if setup.settings.library_calls == "keep":
        return measured
    if not measured.used_algebra:
        return replace(measured, row=replace(row, speedup_without_algebra=row.speedup))
    plain = replace(setup, settings=replace(setup.settings, algebra=False), times_tuner=False)
    again = _measure(problem, plain, RunDirectory(locate_run(problem, setup) / "without-algebra"))
    if again.row.outcome in ("failed", "undecided"):
        return again
    row = replace(row, speedup_without_algebra=again.row.speedup)
    return Measured(row, measured.needs_rerun or again.needs_rerun)


def _measure(problem: Problem, setup: Setup, directory: RunDirectory) -> Measured:
    root, target = restate(problem, setup.precision, setup.runs / "problems")
    host = replace(setup.host, memory=str(directory.path / "memory"))  # each starts from nothing
    job = Job(str(root), (target,), setup.settings, host)
    directory.path.mkdir(parents=True, exist_ok=True)
    result = optimize.run(job, directory, log.debug)
    row, [done] = _build_row(problem, result, setup), result.targets
    needs_rerun = "memory" in done.rules or (row.outcome == "failed" and done.exit_code == 3)
    if row.outcome == "kept" and done.rules & {"noise", "shared"}:
        row = replace(row, outcome="undecided")
    if row.gpu and (row.outcome == "improved" or (setup.times_tuner and row.outcome != "failed")):
        # max-autotune also changes library calls, and how everything is launched.
        is_tunable = bool(done.regions) or setup.settings.library_calls == "compete"
        try:
            row = _time_again(row, job, directory, setup.times_tuner and is_tunable)
        except (WorkerFailed, OutOfTime) as error:
            failed = replace(row, outcome="failed", detail=f"timing it again: {error}")
            return Measured(failed, needs_rerun=True)
    return Measured(row, needs_rerun, any(each.by_algebra for each in done.replacements))


def locate_run(problem: Problem, setup: Setup) -> Path:
    return setup.runs / f"{problem.level}-{problem.number}"


def _build_row(problem: Problem, result: Result, setup: Setup) -> Row:
    [done], environment = result.targets, result.environment
    profile = done.profile
    return Row(
        level=problem.level,
        problem=problem.number,
        name=problem.file.stem.partition("_")[2],
        outcome=done.outcome,
        baseline_ms=profile.call_ms if profile else None,
        optimized_ms=profile.call_ms if profile else None,
        limit=profile.limit if profile else None,
        compile_s=profile.compile_s if profile else None,
        engine_s=done.engine_s,
        gpu=(environment and environment.gpu) or "",
        torch=environment.torch if environment else "",
        commit=setup.commit,
        precision=setup.precision,
        detail="; ".join(each.description for each in done.replacements) or done.reason,
    )


def _time_again(row: Row, job: Job, directory: RunDirectory, times_tuner: bool) -> Row:
    if row.outcome != "improved" and not times_tuner:  # with no Triton kernel, nothing is tuned
        return replace(row, tuner_speedup=1.0, over_tuner=1.0)
    [target], clock = job.targets, Clock(job.settings.budget_s, log.debug)
    checkout = Checkout(Path(job.root)).patched(directory.read_patch())
    # The tuner compiles hundreds of kernels for a deep model: too many for a sweep's one thread.
    all_cores = {"TORCHINDUCTOR_COMPILE_THREADS": str(len(os.sched_getaffinity(0)))}
    with open_workspace(checkout.root, job.host, clock) as workspace:
        root = checkout.lay_out(workspace.staged, [target.path])
        with closing(Worker(workspace, "confirm", all_cores if times_tuner else None)) as worker:
            worker.ask(LoadPatched(str(root), target, str(root / FOLDER)))
            if row.outcome == "improved":
                case = performance.summarize(time_model(worker, times_only=True).cases[0])
                times = {"baseline_ms": case.baseline_ms, "optimized_ms": case.optimized_ms}
                row = replace(row, speedup=case.speedup, **times)  # type: ignore[arg-type]
            if times_tuner:
                peer = INDUCTORS_TUNER if job.settings.library_calls == "keep" else MAX_AUTOTUNE
                [blocks] = worker.ask(TimeBesideOptions(peer, fresh_seed())).cases
                tuner = blocks.second_baseline
                row = replace(row, tuner_speedup=_median_ratio(blocks.baseline, tuner))
                row = replace(row, over_tuner=_median_ratio(tuner, blocks.candidate))
    return row


def _median_ratio(slow: tuple[float, ...], fast: tuple[float, ...]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))

"""Runs a job: it takes each target through the pipeline, and writes a run directory."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.engine import report
from kernelopt.engine.backends.handwritten import resume
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.prune import prune
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.backends.inductor.prune import FolderPruner
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.comparison.settings import add_trials
from kernelopt.engine.comparison.stage import compare_all, conclude
from kernelopt.engine.core import codec, gpus
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.protocol import Describe
from kernelopt.engine.core.types import Environment, Job, Result, Target
from kernelopt.engine.model_pipeline import ModelPipeline
from kernelopt.engine.pipeline import Optimized, Pipeline
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.replacements import changes, reach
from kernelopt.engine.search import budget
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Finished, Journal
from kernelopt.engine.store.rundir import RunDirectory, patch_sha256, write_atomically

REGATING_NEEDS_GPU = "older gates passed this run's patch, and only a GPU can gate it again"
SAVED_MEANWHILE = "{} was saved during the run. The patch is for the version that was searched."
MEASURED_ELSEWHERE = "{} was measured on {}, in another try of this run."

OnCompared = Callable[[dict[str, BaseComparison]], None]


def run(
    job: Job,
    directory: RunDirectory,
    progress: Callable[[str], None],
    on_compared: OnCompared = lambda _: None,
) -> Result:
    """Run or resume the job that the directory is for. The checkout is only read.

    `progress` is called every few seconds. If it raises, the run unwinds and can be resumed.
    `on_compared` gets the comparisons with the job's base, before the search begins.
    """
    with directory.lock():
        return _run(job, directory, progress, on_compared)


def _run(
    job: Job, directory: RunDirectory, progress: Callable[[str], None], on_compared: OnCompared
) -> Result:
    clock = Clock(job.settings.budget_s, progress)
    checkout = Checkout(Path(job.root).resolve())
    earlier = directory.read_result() if directory.finished else Result(())
    unconfirmed = {it.name for it in earlier.targets if it.trials and it.stop_cause == "budget"}
    directory.write_job(job)
    journal = Journal(directory.journal)
    for number in journal.damaged_lines:
        clock.say(f"line {number} of {journal.path} is damaged, so its work is done again")
    results, environment, machines = [], None, {}

    def optimize(target: Target) -> Optimized:
        if reason := target.skip_reason:
            return Optimized(stopped(target, "skipped", "input", reason), checkout)
        if clock.left_s <= 0 and not commands.all_failed(target):
            reason = "the budget was spent on the targets before it"
            return Optimized(stopped(target, "skipped", "budget", reason, 3), checkout)
        pipeline: Pipeline[Any, Any]
        shared = (workspace, job.settings, journal, target)
        if target.kind == "model" and not target.is_command:
            commands.stop_workers()
            usable = pruner.without_refused(target, checkout)
            pipeline = ModelPipeline(InductorBackend(*shared, usable, pruner))
        else:  # this import brings libcst, which is slow to load and of no use for a model
            from kernelopt.engine.backends.handwritten.backend import HandwrittenBackend

            pipeline = Pipeline(HandwrittenBackend(*shared, checkout, commands, pruned.findings))
        done = pipeline.run(was_unconfirmed=target.name in unconfirmed)
        return done if done.result.is_final else replace(done, checkout=checkout)

    with (
        open_workspace(checkout.root, job.host, clock) as workspace,
        Commands(workspace) as commands,
    ):
        # Tests that need a GPU skip themselves without one, which is no fault of a pull request.
        may_idle = bool(job.head_sha) and not gpus.is_expected()
        job = replace(job, targets=commands.expand(job.targets, may_idle=may_idle))
        comparisons = compare_all(job, workspace, commands, directory)
        if not job.searches:
            return _finish(conclude(job, comparisons, clock), checkout, directory)
        on_compared(comparisons)
        sources = _hash_sources(job, checkout, commands.files)
        resume.begin(journal, sources, checkout, commands.calls)
        pruned = prune(job, checkout, commands)
        job, checkout = replace(job, targets=pruned.targets), pruned.checkout
        pruner = FolderPruner(job, checkout, journal)
        for index, target in enumerate(job.targets):
            if (finished := journal.finished.get(target.name)) and finished.fits(checkout):
                patched = checkout.patched(finished.patch)
                done = Optimized(finished.result, patched, finished.environment)
            else:
                waiting = sum(not later.skip_reason for later in job.targets[index:])
                with clock.limit(budget.for_target(clock.left_s, waiting)):
                    done = optimize(target)
                if earlier.needs_regating and done.result.outcome == "unmeasured":
                    raise CouldNotRun(REGATING_NEEDS_GPU)  # or its result would be overwritten
                if done.result.is_final:
                    checkouts = checkout, done.checkout
                    journal.append(Finished.of(done.result, done.environment, *checkouts))
            results.append(replace(done.result, comparison=comparisons.get(target.name)))
            checkout, environment = done.checkout, done.environment or environment
            if done.environment:
                machines[target.name] = done.environment.machine
        describe_machine = functools.cache(lambda: environment or _describe_machine(workspace))
        checkout, retired = pruner.sweep(checkout, results, describe_machine)
        if job.base:  # last, so that advice takes only the time that every search has left
            commands.stop_workers()
            pairs = zip(job.targets, results, strict=True)
            results = [add_trials(*pair, workspace, journal) for pair in pairs]
    checkout = checkout.trimmed()
    result = Result(
        targets=tuple(results),
        environment=environment,
        head_sha=job.head_sha,
        patch_sha256=patch_sha256(checkout.patch) if checkout.patch else None,
        notes=(
            *pruner.notes(),
            *pruned.notes,
            *changes.list_notes(checkout),
            *reach.list_notes(job.targets, checkout),
            *map(SAVED_MEANWHILE.format, checkout.changed_on_disk()),
            *_list_other_machines(machines),
        ),
        retired=(*pruned.retired, *retired),
        reproduce=job.reproduce,
        engine_s=clock.elapsed_s,
        files=changes.summarize(checkout),
    )
    return _finish(result, checkout, directory)


def _finish(result: Result, checkout: Checkout, directory: RunDirectory) -> Result:
    if checkout.patch:
        directory.write_patch(checkout.patch)
        write_atomically(directory.diff, checkout.diff())
    else:
        directory.remove_patch()
    write_atomically(directory.report, report.render(result).encode())
    directory.write_result(result)
    return result


def _list_other_machines(by_target: dict[str, str]) -> list[str]:
    """The report names the last target's machine, so say where the others' figures are from."""
    last = next(reversed(by_target.values()), None)
    return [MEASURED_ELSEWHERE.format(*each) for each in by_target.items() if each[1] != last]


def _describe_machine(workspace: Workspace) -> Environment | None:
    with (
        contextlib.closing(Worker(workspace)) as worker,
        ignoring("describing the machine", WorkerFailed, OutOfTime),
    ):
        return worker.ask(Describe())
    return None


def _hash_sources(job: Job, checkout: Checkout, launchers: list[str]) -> str:
    """Hash what a journal holds for. Kernels need no place here: trials name their guards."""
    hashes = map(checkout.hash_file, (*(target.path for target in job.targets), *launchers))
    files = [*filter(None, hashes)]  # a target that cannot be read fails alone, later
    return codec.digest([job.head_sha, job.targets, job.settings.min_speedup, files])

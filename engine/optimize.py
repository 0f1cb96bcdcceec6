"""Runs a job: each target in turn, into a run directory."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelopt.engine import report
from kernelopt.engine.backends.handwritten import resume
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.backends.handwritten.prune import prune
from kernelopt.engine.backends.inductor.optimise import Optimised, Optimiser
from kernelopt.engine.backends.inductor.prune import Upkeep
from kernelopt.engine.backends.inductor.summary import LARGER_BUDGET, Summary
from kernelopt.engine.core import codec
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.protocol import Describe
from kernelopt.engine.core.types import Environment, Job, Result, Settings, Target
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Finished, Journal
from kernelopt.engine.store.rundir import RunDirectory, patch_sha256, write_atomically

# With many targets, it is better to finish some than to start them all.
LEAST_TARGET_S = 120.0
REGATING_NEEDS_GPU = "older gates passed this run's patch, and only a GPU can gate it again"
SAVED_MEANWHILE = "{} was saved during the run. The patch is for the version that was searched."


def run(job: Job, directory: RunDirectory, progress: Callable[[str], None]) -> Result:
    """Goes on from the directory's journal, if it has one. The checkout is only read.

    `progress` is called every few seconds. If it raises, the run unwinds and can be resumed.
    """
    with directory.lock():
        return _run(job, directory, progress)


def _run(job: Job, directory: RunDirectory, progress: Callable[[str], None]) -> Result:
    clock = Clock(job.settings.budget_s, progress)
    checkout = Checkout(Path(job.root).resolve())
    earlier = directory.read_result() if directory.finished else Result(())
    unconfirmed = _unconfirmed(earlier)
    directory.write_job(job)
    journal = Journal(directory.journal)
    for number in journal.damaged_lines:
        clock.say(f"line {number} of {journal.path} is damaged, so its work is done again")
    results, environment = [], None
    with (
        open_workspace(checkout.root, job.host, clock) as workspace,
        Commands(workspace) as commands,
    ):
        job = replace(job, targets=commands.expand(job.targets))
        resume.begin(journal, _sources(job, checkout, commands.files), checkout, commands.calls)
        pruned = prune(job, checkout, commands)
        job, checkout = replace(job, targets=pruned.targets), pruned.checkout
        upkeep = Upkeep(job, checkout, journal)
        for index, target in enumerate(job.targets):
            if (finished := journal.finished.get(target.name)) and finished.fits(checkout):
                done = Optimised(
                    finished.result, checkout.patched(finished.patch), finished.environment
                )
            else:
                waiting = sum(not later.skip_reason for later in job.targets[index:])
                with clock.limit(max(LEAST_TARGET_S, clock.left_s / max(1, waiting))):
                    done = _optimise(
                        workspace,
                        job.settings,
                        journal,
                        checkout,
                        target,
                        commands,
                        upkeep,
                        pruned.findings,
                        was_unconfirmed=target.name in unconfirmed,
                    )
                if earlier.needs_regating and done.result.outcome == "unmeasured":
                    raise CouldNotRun(REGATING_NEEDS_GPU)  # or its result would be overwritten
                if done.result.is_final:
                    checkouts = checkout, done.checkout
                    journal.append(Finished.of(done.result, done.environment, *checkouts))
            results.append(done.result)
            checkout, environment = done.checkout, done.environment or environment
        card = functools.cache(lambda: environment or _describe(workspace))
        checkout, retired = upkeep.sweep(checkout, results, card)
    checkout = checkout.trimmed()
    result = Result(
        targets=tuple(results),
        environment=environment,
        head_sha=job.head_sha,
        patch_sha256=patch_sha256(checkout.patch) if checkout.patch else None,
        notes=(
            *upkeep.notes(),
            *pruned.notes,
            *map(SAVED_MEANWHILE.format, checkout.changed_on_disk()),
        ),
        retired=(*pruned.retired, *retired),
        reproduce=job.reproduce,
        engine_s=clock.elapsed_s,
    )
    if checkout.patch:
        directory.write_patch(checkout.patch)
        write_atomically(directory.diff, checkout.diff())
    else:
        directory.remove_patch()
    write_atomically(directory.report, report.render(result).encode())
    directory.write_result(result)
    return result


def _unconfirmed(earlier: Result) -> set[str]:
    """The targets that an earlier try searched, and had no time to bring to a verdict."""
    return {each.name for each in earlier.targets if each.trials and LARGER_BUDGET in each.reason}


def _optimise(
    workspace: Workspace,
    settings: Settings,
    journal: Journal,
    checkout: Checkout,
    target: Target,
    commands: Commands,
    upkeep: Upkeep,
    findings: Sequence[Finding],
    *,
    was_unconfirmed: bool,
) -> Optimised:
    if target.skip_reason:
        return Optimised(Summary(target).result("skipped", target.skip_reason), checkout, None)
    if workspace.clock.left_s <= 0 and not commands.all_failed(target):
        reason = "the budget was spent on the targets before it"
        return Optimised(Summary(target).result("skipped", reason, 3), checkout, None)
    if target.kind != "model" or target.is_command:
        # It brings libcst, which is slow to import and of no use for a model.
        from kernelopt.engine.backends.handwritten.optimise import KernelOptimiser

        shared = (workspace, settings, journal, checkout)
        return KernelOptimiser(*shared, target, commands, findings).run()
    commands.stop_workers()
    start = upkeep.start_of(target, checkout)
    optimiser = Optimiser(workspace, settings, journal, start, target, upkeep)
    done = optimiser.run(was_unconfirmed=was_unconfirmed)
    return done if done.result.is_final else replace(done, checkout=checkout)


def _describe(workspace: Workspace) -> Environment | None:
    with contextlib.closing(Worker(workspace)) as worker:
        try:
            return worker.ask(Describe())
        except (WorkerFailed, OutOfTime):
            return None


def _sources(job: Job, checkout: Checkout, launchers: list[str]) -> str:
    """What a journal is good for. Kernels need no place here: trials name their guards."""
    files = []
    for path in (*(target.path for target in job.targets), *launchers):
        with contextlib.suppress(BadInput):  # that target alone fails, when its turn comes
            files.append(hashlib.sha256(checkout.read(path) or b"").hexdigest())
    return codec.digest([job.head_sha, job.targets, job.settings.min_speedup, files])

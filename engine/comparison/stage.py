"""Compares a job's targets with its base, before the search and within a share of the budget."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.comparison import pair
from kernelopt.engine.comparison.pair import Commit, Undecided, blame_side
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.comparison_protocol import LoadSide
from kernelopt.engine.core.errors import KerneloptError
from kernelopt.engine.core.recording import TOY_BYTES, Call
from kernelopt.engine.core.types import Job, Result, Target
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.search import budget
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import RunDirectory

MAX_CALLS = 4  # of a hand-written kernel; the largest are timed together
SEARCH_OFF = "the search is turned off"
# Another try may get past these. To time noise again would be to draw until a verdict comes.
PASSING_DOUBTS = ("base", "head", "no-gpu", "shared", "budget", "worker")
NEW = BaseComparison("new", "the base does not have it")


@dataclass(frozen=True)
class _Tree:
    """A tree is one commit's files, and the recordings of its commands."""

    workspace: Workspace
    commands: Commands

    def read(self, path: str) -> bytes | None:
        return Checkout(self.workspace.root).read(path)


def compare_all(
    job: Job, workspace: Workspace, commands: Commands, directory: RunDirectory
) -> dict[str, BaseComparison]:
    """Return the comparisons by target. No verdict in the run directory is measured again."""
    if not job.base:
        return {}
    done = directory.read_comparisons(job)
    if not directory.has_searched:  # or else the new budget is for the rest of the search
        done = {name: it for name, it in done.items() if it.doubt not in PASSING_DOUBTS}
    waiting = [it for it in job.targets if not it.skip_reason and it.name not in done]
    clock, host = workspace.clock, replace(job.host, recordings=None)
    with (
        clock.limit(clock.left_s * (budget.COMPARISON_SHARE if job.searches else 1.0)),
        open_workspace(Path(job.base.root).resolve(), host, clock) as at_base,
        Commands(at_base) as base_commands,
    ):
        trees = _Tree(at_base, base_commands), _Tree(workspace, commands)
        for index, target in enumerate(waiting):
            started_s = clock.elapsed_s
            with clock.limit(budget.for_target(clock.left_s, len(waiting) - index)):
                result = _try_comparing(target, *trees)
            limit = job.base.max_slowdown
            is_over = limit is not None and (result.ratio_low or 0.0) > 1 + limit
            done[target.name] = replace(
                result,
                exceeds_limit=is_over and result.verdict == "slower",
                engine_s=clock.elapsed_s - started_s,
            )
            directory.write_comparisons(job, done)
    return done


def conclude(job: Job, comparisons: dict[str, BaseComparison], clock: Clock) -> Result:
    """Return the result of a job that does not search. A head that cannot run is its failure."""
    results = []
    for target in job.targets:
        comparison = comparisons.get(target.name)
        if target.skip_reason:
            result = stopped(target, "skipped", "input", target.skip_reason)
        elif comparison and comparison.doubt == "head":
            result = stopped(target, "failed", "input", comparison.reason, 2)
        elif comparison and comparison.doubt in ("budget", "worker", "shared"):
            result = stopped(target, "skipped", "search-off", SEARCH_OFF, 3)
        else:
            result = stopped(target, "skipped", "search-off", SEARCH_OFF)
        results.append(replace(result, comparison=comparison))
    return Result(
        tuple(results), head_sha=job.head_sha, reproduce=job.reproduce, engine_s=clock.elapsed_s
    )


def _try_comparing(target: Target, base: _Tree, head: _Tree) -> BaseComparison:
    try:
        return _compare(target, base, head)
    except Undecided as undecided:
        return BaseComparison("undecided", str(undecided), doubt=undecided.doubt)
    except OutOfTime:
        reason = "its share of the budget ran out: give the run a larger budget"
        return BaseComparison("undecided", reason, doubt="budget")
    except (WorkerFailed, KerneloptError) as error:
        return BaseComparison("undecided", str(error), doubt="worker")


def _compare(target: Target, base: _Tree, head: _Tree) -> BaseComparison:
    if target.is_command:  # it would have been replaced by what it runs
        with blame_side("head"):
            head.commands.recording(target.commands[0])
    if not _is_defined(target, base):
        return NEW
    head.workspace.clock.check()
    old, new = (LoadSide(str(tree.workspace.root), target) for tree in (base, head))
    if target.kind != "model":
        with blame_side("head"):
            after = _find_calls(target, head)
        if not after:
            raise Undecided(
                "inputs", f"no call of it on {TOY_BYTES >> 20} MiB or more was recorded"
            )
        with blame_side("base"):
            before = _find_calls(target, base)
        if not before:
            return NEW
        old_calls, new_calls = _match_calls(before, after)
        old, new = replace(old, calls=old_calls), replace(new, calls=new_calls)
    elif target.commands:
        with blame_side("base"):
            recordings = [tree.commands.recording(target.commands[0]) for tree in (base, head)]
        if not (earlier := find_earlier(target, *(it.models for it in recordings))):
            return NEW
        old = replace(old, target=earlier)
    base.commands.stop_workers()
    return pair.compare(Commit("base", base.workspace, old), Commit("head", head.workspace, new))


def find_earlier(model: Target, before: Sequence[Target], after: Sequence[Target]) -> Target | None:
    """Return the base's version of a command's model.

    A name ends in a hash of the weights' shapes and the mode, which the change may have altered.
    """

    def list_namesakes(models: Sequence[Target], others: Sequence[Target]) -> list[Target]:
        stem, taken = model.name.rpartition("-")[0], {other.name for other in others}
        alike = (
            it for it in models if (it.name.rpartition("-")[0], it.train) == (stem, model.train)
        )
        return [it for it in alike if it.name not in taken]

    if same := next((it for it in before if it.name == model.name), None):
        return same
    gone, added = list_namesakes(before, after), list_namesakes(after, before)
    if gone and len(gone) + len(added) > 2:
        raise Undecided("inputs", "several models of its class changed, and they cannot be paired")
    return next(iter(gone), None)


def _is_defined(target: Target, tree: _Tree) -> bool:
    """Tell whether the tree may have the target. A command's model is known only by running it."""
    source = tree.read(target.path)
    if source is None or (target.kind == "model" and target.commands):
        return source is not None
    name = target.symbol or target.factory or "get_inputs"
    return bool(re.search(rf"\b{re.escape(name)}\b|import \*", source.decode(errors="replace")))


def _find_calls(target: Target, tree: _Tree) -> list[Call]:
    """Return the calls that launch a kernel. A failed command matters only if there are none."""
    calls: list[Call] = []
    failures = {}
    for command in target.commands:
        try:
            calls += _filter_calls(target, tree.commands.recording(command).calls)
        except WorkerFailed as failure:
            failures[command] = failure
    for command, error in failures.items():
        if not calls and tree.commands.is_to_blame(command, target):
            raise error
    return calls


def _filter_calls(target: Target, calls: Sequence[Call]) -> Iterator[Call]:
    for call in calls:
        launched = {(launch.path, launch.kernel) for launch in call.launches}
        if (
            (target.path, target.symbol) in launched
            and not call.obstacle
            and call.nbytes >= TOY_BYTES
        ):
            yield call


def _match_calls(
    before: Sequence[Call], after: Sequence[Call]
) -> tuple[tuple[Call, ...], tuple[Call, ...]]:
    """Return the largest calls that both sides make with the same shapes, in the same order."""
    old, new = (
        {(call.function, call.arguments): call for call in reversed(calls)}
        for calls in (before, after)
    )
    shared = sorted(old.keys() & new.keys(), key=lambda key: (-new[key].nbytes, key))[:MAX_CALLS]
    if not shared:
        was, now = (f"{calls[0].function}({calls[0].arguments})" for calls in (before, after))
        raise Undecided("inputs", f"its inputs changed from {was} to {now}")
    return tuple(old[key] for key in shared), tuple(new[key] for key in shared)

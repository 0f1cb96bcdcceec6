"""Compares one target's two sides, each in a worker of its own."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.backends.handwritten.commands import AS_IN_EAGER_CODE
from kernelopt.engine.comparison import timing
from kernelopt.engine.comparison.causes import Difference
from kernelopt.engine.comparison.changes import Changes
from kernelopt.engine.core.comparison import BaseComparison, Doubt
from kernelopt.engine.core.comparison_protocol import LoadSide, ProfileSide, Side, Work
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Timings
from kernelopt.engine.core.protocol import Describe
from kernelopt.engine.gates.performance import LAUNCH_BOUND_SHARE
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.store.checkout import Checkout

EQUAL_KERNELS = "it runs the same kernels"


class Undecided(Exception):
    """The two sides cannot be compared. The message says why."""

    def __init__(self, doubt: Doubt, reason: str) -> None:
        super().__init__(reason)
        self.doubt = doubt


@contextlib.contextmanager
def blame_side(name: Doubt) -> Iterator[None]:
    try:
        yield
    except WorkerFailed as failure:
        raise Undecided(name, f"the {name} could not be run: {failure}") from failure


class Commit:
    """This is one side's worker, with the request that loads the target there."""

    def __init__(self, name: Doubt, workspace: Workspace, request: LoadSide) -> None:
        # Both sides get the same hash tables, whose layout shows in the host's speed.
        env = {
            "PYTHONHASHSEED": "0",
            **({} if request.target.kind == "model" else AS_IN_EAGER_CODE),
        }
        self.name, self.workspace, self.request = name, workspace, request
        self.worker = Worker(workspace, env=env)

    def load(self) -> Side:
        self.workspace.clock.say(f"compiling the {self.name} of {self.request.target.name}")
        with blame_side(self.name):
            return self.worker.set_up(self.request)

    def profile(self) -> tuple[Work, ...] | None:
        with ignoring(f"profiling the {self.name}", WorkerFailed):  # it can still be timed
            return self.worker.ask(ProfileSide())
        return None


def compare(base: Commit, head: Commit) -> BaseComparison:
    """Return the comparison, or raise `Undecided`, `WorkerFailed` or `OutOfTime`."""
    with contextlib.closing(base.worker), contextlib.closing(head.worker):
        for commit in (head, base):
            commit.worker.start()
        # One at a time, since a compile times kernels. The base then finds most of them cached.
        new, old = head.load(), base.load()
        _require_same_inputs(old, new)
        difference, is_equal = _find_difference(base, head)
        if is_equal and _has_same_host_work(old, new):
            result = BaseComparison("unchanged", EQUAL_KERNELS, 1.0, has_equal_kernels=True)
        elif not new.environment.gpu:
            reason = "its work changed, and there is no GPU to time it on"
            result = BaseComparison("undecided", reason, doubt="no-gpu")
        else:
            # All of a hand-written kernel's time is in what differs, so that proves nothing.
            added_ms = difference.added_ms if head.request.target.kind == "model" else None
            result = _time(base, head, timing.Evidence(_is_launch_bound(old, new), added_ms))
    if result.verdict != "unchanged":
        result = replace(result, causes=difference.explain(result, old.events, new.events))
    if result.verdict in ("slower", "faster"):
        result = replace(result, lines=difference.list_lines())
    return replace(result, base_peak_bytes=old.peak_bytes, head_peak_bytes=new.peak_bytes)


def _require_same_inputs(old: Side, new: Side) -> None:
    if old.inputs != new.inputs:
        raise Undecided("inputs", f"its inputs changed from {old.inputs} to {new.inputs}")
    for name, value in new.integers.items():
        if (before := old.integers.get(name, value)) != value:
            raise Undecided("inputs", f"one of its arguments changed from {before} to {value}")


def _find_difference(base: Commit, head: Commit) -> tuple[Difference, bool]:
    """Return how the profiles differ, and whether they prove that the GPU's work is the same."""
    head.workspace.clock.say(f"profiling both sides of {head.request.target.name}")
    old, new = base.profile(), head.profile()
    changes = Changes(Checkout(base.workspace.root), Checkout(head.workspace.root))
    fallback = changes.find_first(head.request.target.path)
    if old is None or new is None:
        return Difference((), (), changes, fallback), False
    difference = Difference(old, new, changes, fallback)
    is_seen = head.request.target.kind == "model" or any(not work.name for work in new)
    return difference, difference.is_empty and is_seen and all(it.kind != "opaque" for it in new)


def _has_same_host_work(old: Side, new: Side) -> bool:
    """Tell whether nothing else, such as a flag or slow Python code, sets equal kernels apart."""
    times = sorted(side.call_ms or 1.0 for side in (old, new))
    is_alike = (old.flags, len(old.events)) == (new.flags, len(new.events))
    bias = timing.MAX_HOST_BIAS if _is_launch_bound(old, new) else timing.MAX_BIAS
    return is_alike and times[1] / times[0] < bias


def _is_launch_bound(*sides: Side) -> bool:
    return any((it.host_ms or 0.0) >= LAUNCH_BOUND_SHARE * (it.call_ms or 0.0) for it in sides)


def _time(base: Commit, head: Commit, evidence: timing.Evidence) -> BaseComparison:
    clock, name = head.workspace.clock, head.request.target.name

    def restart() -> None:
        clock.say("timing both in new processes, since the difference is small")
        for commit in (base, head):
            commit.worker.close()
            commit.worker.start()

    def time() -> Timings:
        for commit in (head, base):
            commit.worker.ask(Describe())  # a new process loads its side now, and not in its turn
        with head.worker.keep_gpu_lock(), base.worker.keep_gpu_lock(beside=head.worker):
            return timing.time_in_turns(base.worker, head.worker, evidence)

    clock.say(f"timing the base of {name} against its head")
    return timing.decide(time, restart, evidence)

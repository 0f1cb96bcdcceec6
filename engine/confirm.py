"""Gates 3 and 4, in a process that has seen nothing of the search."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from kernelopt.engine.client import Worker, WorkerFailed
from kernelopt.engine.clock import Clock
from kernelopt.engine.crew import fresh_seed
from kernelopt.engine.evidence import Timings
from kernelopt.engine.gates import model, numeric, performance
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.protocol import ExamineModel, LoadPatched, TimeModel
from kernelopt.engine.types import Accuracy, CaseTiming, Environment, GateName, Verdict

NO_GPU = Verdict("performance", "not-run", "there is no GPU to measure on")


@dataclass(frozen=True)
class Confirmation:
    model: Verdict
    performance: Verdict
    accuracy: tuple[Accuracy, ...] = ()
    cases: tuple[CaseTiming, ...] = ()


def not_reached(gate: GateName) -> Verdict:
    return Verdict(gate, "not-run", "an earlier gate did not pass")


def confirm(
    worker: Worker,
    clock: Clock,
    environment: Environment,
    patched: LoadPatched,
    files: Collection[str],
    min_speedup: float,
) -> Confirmation:
    clock.say("checking the whole patched model (gate 3)")
    try:
        launches = worker.ask(patched)
        examination = worker.ask(ExamineModel(fresh_seed(), "model"))
    except WorkerFailed as failure:
        return Confirmation(casualty("model", failure), not_reached("performance"))
    verdict = model.judge_patched(launches, files, examination)
    accuracy = numeric.accuracy([examination])
    if not verdict.passed:
        return Confirmation(verdict, not_reached("performance"), accuracy)
    if not environment.gpu:
        return Confirmation(verdict, NO_GPU, accuracy)
    clock.say("timing it against the baseline (gate 4)")
    speed, cases = measure(worker, min_speedup)
    return Confirmation(verdict, speed, accuracy, cases)


def measure(worker: Worker, min_speedup: float) -> tuple[Verdict, tuple[CaseTiming, ...]]:
    try:
        timings = time_undisturbed(worker)
    except WorkerFailed as failure:
        return casualty("performance", failure), ()
    cases = tuple(performance.summarise(blocks) for blocks in timings.cases)
    return performance.judge(timings, min_speedup), cases


def time_undisturbed(worker: Worker, *, times_only: bool = False) -> Timings:
    return undisturbed(lambda attempt: worker.ask(TimeModel(fresh_seed(), times_only, attempt)))


def undisturbed(time: Callable[[int], Timings]) -> Timings:
    """Other work on the GPU often passes. Only its presence, never a result, asks for a repeat."""
    for attempt in range(len(performance.PROBES_S)):
        timings = time(attempt)
        if timings.breach or timings.busy_share <= performance.LARGEST_BUSY_SHARE:
            break
    return timings


def casualty(gate: GateName, failure: WorkerFailed) -> Verdict:
    """An error, a timeout or a crash inside a gate is a failure, never a pass."""
    return failed(gate, "error" if failure.kind == "input" else failure.kind, str(failure))

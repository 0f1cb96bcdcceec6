"""Gates 3 and 4, in a process that has seen nothing of the search."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Capture, Timings
from kernelopt.engine.core.protocol import ExamineModel, LoadPatched, TimeModel
from kernelopt.engine.core.types import Accuracy, CaseTiming, GateName, Settings, Verdict
from kernelopt.engine.gates import model, numeric, performance
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed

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
    capture: Capture,
    patched: LoadPatched,
    files: Collection[str],
    settings: Settings,
) -> Confirmation:
    clock.say("checking the whole patched model (gate 3)")
    try:
        launches = worker.ask(patched)
        examination = worker.ask(ExamineModel(fresh_seed(), "model"))
    except WorkerFailed as failure:
        return Confirmation(casualty("model", failure), not_reached("performance"))
    verdict = model.judge_patched(launches, files, examination)
    accuracy = numeric.summarize_accuracy([examination])
    if not verdict.passed:
        return Confirmation(verdict, not_reached("performance"), accuracy)
    if not capture.environment.gpu:
        return Confirmation(verdict, NO_GPU, accuracy)
    clock.say("timing it against the baseline (gate 4)")

    def restart() -> None:
        worker.close()
        worker.ask(patched)

    speed, cases = measure(lambda: time_undisturbed(worker), restart, clock, settings.min_speedup)
    if speed.passed:
        growth = settings.max_memory_growth
        speed = performance.check_memory(cases, capture.peak_bytes, growth) or speed
    return Confirmation(verdict, speed, accuracy, cases)


def measure(
    time: Callable[[], Timings], restart: Callable[[], None], clock: Clock, min_speedup: float
) -> tuple[Verdict, tuple[CaseTiming, ...]]:
    """Run gate 4. After `restart`, `time` must measure in a new process.

    The host's speed differs between processes by more than one process's bounds can show. So the
    gain of a launch-bound call has to pass in two, and the lower figure is the one reported.
    """
    try:
        timings = time()
        verdict = performance.judge(timings, min_speedup)
        if verdict.passed and performance.is_launch_bound(timings):
            clock.say("timing it in a second process, since the call is close to launch-bound")
            restart()
            second = time()
            if performance.judge(second, min_speedup).passed:
                timings = min(timings, second, key=performance.overall_speedup)
                which = "the lower of two processes"
            else:
                timings, which = second, "in a second process"
            verdict = performance.judge(timings, min_speedup)
            verdict = replace(verdict, reason=f"{verdict.reason}; {which}")
    except WorkerFailed as failure:
        return casualty("performance", failure), ()
    return verdict, tuple(map(performance.summarize, timings.cases))


def time_undisturbed(worker: Worker, *, times_only: bool = False) -> Timings:
    return undisturbed(lambda attempt: worker.ask(TimeModel(fresh_seed(), times_only, attempt)))


def undisturbed(time: Callable[[int], Timings]) -> Timings:
    """Other work on the GPU often passes. Only its presence, never a result, asks for a repeat."""
    for attempt in range(len(performance.PROBES_S)):
        timings = time(attempt)
        if timings.violation or timings.busy_share <= performance.MAX_BUSY_SHARE:
            break
    return timings


def casualty(gate: GateName, failure: WorkerFailed) -> Verdict:
    """An error, a timeout or a crash inside a gate is a failure, never a pass."""
    return failed(gate, "error" if failure.kind == "input" else failure.kind, str(failure))

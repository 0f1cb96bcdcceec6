"""The sequence of the four gates. `optimize`, `check` and `verify` all decide through `confirm`."""

import logging
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.measurements import Examination, Timings
from kernelopt.engine.core.protocol import TimeModel
from kernelopt.engine.core.types import GATES, Accuracy, CaseTiming, Settings, Verdict
from kernelopt.engine.gates import numeric, performance
from kernelopt.engine.gates.verdicts import Refusal, failed
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.search.evaluator import judge_failure

log = logging.getLogger(__name__)

NO_GPU = Verdict("performance", "not-run", "there is no GPU to measure on")
MIN_NEAR_MISS = 1.01


class Change(ABC):
    """A change is what the gates judge: candidates staged in a checkout, or a submitted file."""

    def __init__(self) -> None:
        self.examinations: list[Examination] = []  # the source of the report's accuracy

    @property
    @abstractmethod
    def has_gpu(self) -> bool: ...

    @abstractmethod
    def check_static(self) -> Verdict:
        """Run gate 1, on the source and on what it compiles to."""

    @abstractmethod
    def check_correctness(self) -> Verdict:
        """Run gate 2, which compares each kernel with its baseline and with float64."""

    @abstractmethod
    def check_model(self) -> Verdict:
        """Run gate 3, which does so for the whole call, loaded as production would load it."""

    @abstractmethod
    def time(self) -> Timings:
        """Time the whole call against its baseline, for gate 4."""

    @abstractmethod
    def restart(self) -> None:
        """Load the change in a new process."""

    def time_unchanged(self) -> Timings:
        """Time the calls that gain nothing from the change, but pay for its guard."""
        return Timings(())

    def peak_bytes(self, cases: Sequence[CaseTiming]) -> int:
        """Return the baseline's peak memory with its inputs, or 0 if memory is not judged."""
        return 0


@dataclass(frozen=True)
class Confirmation:
    """A confirmation holds the verdicts of all four gates on one change."""

    gates: tuple[Verdict, ...]
    accuracy: tuple[Accuracy, ...] = ()
    cases: tuple[CaseTiming, ...] = ()

    @property
    def model(self) -> Verdict:
        return self.gates[GATES.index("model")]

    @property
    def performance(self) -> Verdict:
        return self.gates[GATES.index("performance")]

    @property
    def stopped_at(self) -> Verdict | None:
        return next((verdict for verdict in self.gates if not verdict.passed), None)

    @property
    def is_near_miss(self) -> bool:
        """Whether the change is correct and seems faster, but by too little to pass alone."""
        if self.performance.rule not in ("speedup", "noise"):
            return False
        return statistics.geometric_mean(case.speedup for case in self.cases) >= MIN_NEAR_MISS


def confirm(
    change: Change, settings: Settings, clock: Clock, *, timeout_fails: bool = False
) -> Confirmation:
    """Run the gates in order, up to the first that does not pass."""
    cases: tuple[CaseTiming, ...] = ()

    def check_performance() -> Verdict:
        nonlocal cases
        verdict, cases = _run_gate_4(change, settings, clock) if change.has_gpu else (NO_GPU, ())
        return verdict

    checks = (change.check_static, change.check_correctness, change.check_model, check_performance)
    verdicts: list[Verdict] = []
    for number, (gate, check) in enumerate(zip(GATES, checks, strict=True), 1):
        if verdicts and not verdicts[-1].passed:
            verdicts.append(Verdict(gate, "not-run", "an earlier gate did not pass"))
            continue
        clock.say(f"running the {gate} gate (gate {number})")
        try:
            verdicts.append(check())
        except Refusal as refusal:
            verdicts.append(refusal.verdict(gate))
        except WorkerFailed as failure:
            verdicts.append(judge_failure(gate, failure))
        except OutOfTime as error:
            if not timeout_fails:
                raise
            verdicts.append(failed(gate, "timeout", str(error)))
        log.debug("%s gate %s: %s", gate, verdicts[-1].status, verdicts[-1].reason)
    return Confirmation(tuple(verdicts), numeric.summarize_accuracy(change.examinations), cases)


def _run_gate_4(
    change: Change, settings: Settings, clock: Clock
) -> tuple[Verdict, tuple[CaseTiming, ...]]:
    verdict, cases = judge_speed(change.time, change.restart, clock, settings.min_speedup)
    if not verdict.passed:
        return verdict, cases
    growth = settings.max_memory_growth
    if refusal := performance.check_memory(cases, change.peak_bytes(cases), growth):
        return refusal, cases
    for case in map(performance.summarize, change.time_unchanged().cases):
        if case.speedup_high < 1 - case.noise:
            detail = f"{case.speedup:.3f}x on {case.case}, which only pays for the guard"
            return failed("performance", "regression", detail), (*cases, case)
    return verdict, cases


def judge_speed(
    time: Callable[[], Timings], restart: Callable[[], None], clock: Clock, min_speedup: float
) -> tuple[Verdict, tuple[CaseTiming, ...]]:
    """Judge the timings of gate 4. After `restart`, `time` must measure in a new process.

    The host's speed differs between processes by more than one process's bounds can show. So the
    gain of a launch-bound call has to pass in two, and the lower figure is the one reported.
    """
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
    return verdict, tuple(map(performance.summarize, timings.cases))


def time_model(worker: Worker, *, times_only: bool = False) -> Timings:
    return time_undisturbed(lambda n: worker.ask(TimeModel(fresh_seed(), times_only, n)))


def time_undisturbed(time: Callable[[int], Timings]) -> Timings:
    """Time again while other work holds the GPU. A poor result alone never earns a repeat."""
    for attempt in range(len(performance.PROBES_S)):
        timings = time(attempt)
        if timings.violation or timings.busy_share <= performance.MAX_BUSY_SHARE:
            break
    return timings

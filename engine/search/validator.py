"""The validator puts sets of one target's winners before the gates, for bisection to choose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core.types import CaseTiming, Rejection, StepTiming, Verdict
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.confirm import Confirmation, confirm
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import judge_failure
from kernelopt.engine.search.site import Winner
from kernelopt.engine.search.staged import Staged
from kernelopt.engine.store.checkout import Checkout

Winners = Sequence[Winner[Any, Any]]


@dataclass(frozen=True)
class Confirmed:
    """This is a set of winners, with the verdicts on exactly that set and the patch they saw."""

    winners: Winners
    confirmation: Confirmation
    checkout: Checkout
    dropped: tuple[Rejection, ...] = ()  # by bisection, on the way to this set
    step: StepTiming | None = None  # of the command that runs the model, if one does
    took_s: float = 0.0  # this confirmation alone


class Validator:
    """Each confirmation gets a new process. Probes reuse it, since its baseline is compiled."""

    def __init__(self, context: SearchContext, stage: Callable[[Winners], Staged]) -> None:
        self._context, self._stage, self._worker = context, stage, context.pool.confirmer
        self._is_used = self._is_loaded = False
        self.min_speedup = context.settings.min_speedup

    def confirm(self, winners: Winners) -> Confirmed:
        if self._is_used:
            self._worker.close()
        self._is_used, self._is_loaded = True, False
        staged = self._stage(winners)
        clock, started_s = self._context.clock, self._context.clock.elapsed_s
        found = confirm(staged, self._context.settings, clock)
        self._is_loaded = found.model.rule not in ("error", "crash", "timeout", "memory")
        return Confirmed(winners, found, staged.checkout, took_s=clock.elapsed_s - started_s)

    def probe_correctness(self, winners: Winners) -> Verdict:
        self._context.clock.say(f"trying {len(winners)} of the winners, to find the one that fails")
        try:
            return self._load(winners).judge_loaded()
        except WorkerFailed as failure:
            self._is_loaded = False
            return judge_failure("model", failure)

    def probe_speed(self, winners: Winners) -> Sequence[CaseTiming]:
        self._context.clock.say(f"timing {len(winners)} of the winners, to find one that is slow")
        return [*map(performance.summarize, self._load(winners).time().cases)]

    def _load(self, winners: Winners) -> Staged:
        staged = self._stage(winners)
        if not self._is_loaded:
            self._worker.close()
        staged.load(swap=self._is_loaded)
        self._is_loaded = True
        return staged

"""Turns what happened to one target into its result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.backends.base import Backend
from kernelopt.engine.core.types import (
    GATES,
    Outcome,
    Rejection,
    Replacement,
    StopCause,
    Target,
    TargetResult,
)
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search.validator import Confirmed
from kernelopt.engine.store.journal import Trial

MAX_REJECTIONS = 50
BASELINE_PROPOSERS = ("compiler", "author")


def stopped(
    target: Target, outcome: Outcome, cause: StopCause | None, reason: str, exit_code: int = 0
) -> TargetResult:
    result = TargetResult(target.name, target.path, target.kind, outcome, reason)
    return replace(result, stop_cause=cause, exit_code=exit_code, compile_hint=target.compile_hint)


class Summary:
    """A summary reads the backend as it stands, so a target cut short still says what is known."""

    def __init__(self, backend: Backend[Any, Any]) -> None:
        self._backend = backend

    def result(
        self, outcome: Outcome, cause: StopCause | None, reason: str, exit_code: int = 0
    ) -> TargetResult:
        result = stopped(self._backend.target, outcome, cause, reason, exit_code)
        if self._backend.environment is None:
            return result
        finalists_first = sorted(self._trials, key=lambda trial: trial.stage != "gates")
        rejected = [
            Rejection(trial.description, trial.verdict)
            for trial in finalists_first
            if trial.verdict and not trial.passed
        ]
        result = replace(result, rejected=(*rejected[:MAX_REJECTIONS],), trials=len(self._screened))
        return self._backend.add_details(result, self._screened)

    def out_of_time(self, why: object) -> TargetResult:
        outcome: Outcome = "kept" if self._has_gpu else "unmeasured"
        outcome = outcome if self._backend.environment else "failed"
        return self.result(outcome, "budget", f"{why}: give it a larger budget", 3)

    def without_winners(self, expected_speedup: float | None) -> TargetResult:
        coverage, tried = self._backend.coverage, pluralize(len(self._screened), "candidate")
        if coverage.is_cut_short and not self._screened:
            return self.out_of_time("the budget ran out before any candidate was tried")
        if coverage.left_out and not self._trials:
            return self.result("skipped", "no-sites", coverage.left_out[0])
        if coverage.is_cut_short:
            tried = f"the {tried} that the budget had time for"
        if not self._has_gpu:
            return self.result("unmeasured", "no-gpu", explain_none_passed(tried, self._trials))
        reason = explain_no_gain(tried, self._trials, expected_speedup)
        return self.result("kept", "no-gain", reason)

    def with_winners(self, confirmed: Confirmed) -> TargetResult:
        winners, confirmation = confirmed.winners, confirmed.confirmation
        kernel_accuracy = (
            replace(each, output=f"{each.output} of {winner.site.kernels[-1]}")
            for winner in winners
            for each in winner.examined.accuracy
        )
        ships = not (confirmation.stopped_at or self._backend.target.compile_hint)
        return replace(
            self._conclude(confirmed),
            gates=confirmation.gates,
            cases=confirmation.cases,
            accuracy=confirmation.accuracy or tuple(kernel_accuracy),
            replacements=self.describe(confirmed) if ships else (),
            dropped=confirmed.dropped,
            step=confirmed.step,
        )

    def describe(self, confirmed: Confirmed) -> tuple[Replacement, ...]:
        described = map(self._backend.describe, confirmed.winners)
        follow = confirmed.checkout.follow_line
        return tuple(replace(it, sources=(*map(follow, it.sources),)) for it in described)

    def _conclude(self, confirmed: Confirmed) -> TargetResult:
        winners = self._backend.name_winners(confirmed.winners)
        if (gate := confirmed.confirmation.stopped_at) is None:
            passed = f"{winners} passed all four gates"
            if not self._backend.target.compile_hint:
                return self.result("improved", None, passed)
            reason = f"{passed}, but would do nothing until it is compiled, so there is no patch"
            return self.result("kept", "not-compiled", reason)
        if gate.status == "not-run":
            passed = f"{winners} passed gates 1 to 3 in the Triton interpreter"
            reason = f"{passed}; only a GPU can show a speedup, so there is no patch"
            return self.result("unmeasured", "no-gpu", reason)
        verb = f"refused {winners}" if gate.status == "failed" else "could not decide"
        reason = f"the {gate.name} gate {verb} ({gate.reason})"
        if not self._has_gpu:
            return self.result("unmeasured", "gate", f"there is no GPU, and {reason}")
        return self.result("kept", "gate", reason, 3 if gate.status == "inconclusive" else 0)

    @property
    def _has_gpu(self) -> bool:
        return bool(self._backend.environment and self._backend.environment.gpu)

    @property
    def _trials(self) -> Sequence[Trial]:
        return [*self._backend.evaluator.trials.values()]

    @property
    def _screened(self) -> Sequence[Trial]:
        screened = (trial for trial in self._trials if trial.stage == "screen")
        return [trial for trial in screened if trial.proposer not in BASELINE_PROPOSERS]


def explain_no_gain(tried: str, trials: Sequence[Trial], expected_speedup: float | None) -> str:
    if expected_speedup:
        gain = f"would make the call only about {expected_speedup:.3f}x faster"
        reason = f"the best of {tried} {gain}"
    elif all(trial.proposer in BASELINE_PROPOSERS for trial in trials):
        reason = "no rule had a candidate for it"
    else:
        reason = f"none of {tried} was both correct and faster"
    if count := sum(trial.ran_out_of_memory for trial in trials):
        reason += f"; {count} ran out of memory, and may win with more of it free"
    return reason


def explain_none_passed(tried: str, trials: Iterable[Trial]) -> str:
    """Without a GPU, name the gate that stopped the candidates that got furthest, and why."""
    refusals = [trial.verdict for trial in trials if trial.verdict and not trial.passed]
    if not refusals:
        return f"there is no GPU, and none of {tried} passed gate 2"
    last = max(refusals, key=lambda verdict: GATES.index(verdict.name))
    gate = GATES.index(last.name) + 1
    return f"there is no GPU, and none of {tried} passed gate {gate} ({last.reason})"

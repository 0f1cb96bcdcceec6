"""Turns what happened to one target into its result."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Region, count_scratch_bytes
from kernelopt.engine.core.types import (
    GATES,
    Outcome,
    Profile,
    RegionSummary,
    Rejection,
    Replacement,
    Target,
    TargetResult,
    Verdict,
)
from kernelopt.engine.search import roofline
from kernelopt.engine.search.confirm import Confirmation
from kernelopt.engine.search.study import Winner
from kernelopt.engine.store.journal import Trial

MOST_REJECTIONS = 50
LARGER_BUDGET = "give it a larger budget"
NO_PATCH = "only a GPU can show a speedup, so there is no patch"


class Account(Protocol):
    """The summary of a target of any kind."""

    def result(self, outcome: Outcome, reason: str, exit_code: int = 0) -> TargetResult: ...

    def out_of_time(self, error: OutOfTime) -> TargetResult: ...


def rejections(trials: Iterable[Trial]) -> tuple[Rejection, ...]:
    finalists_first = sorted(trials, key=lambda trial: trial.stage != "gates")
    rejected = [
        Rejection(trial.description, trial.verdict)
        for trial in finalists_first
        if trial.verdict and not trial.verdict.passed
    ]
    return tuple(rejected[:MOST_REJECTIONS])


def none_passed(tried: str, trials: Iterable[Trial]) -> str:
    """Without a GPU, name the gate that stopped the candidates that got furthest, and why."""
    refusals = [trial.verdict for trial in trials if trial.verdict and not trial.verdict.passed]
    if not refusals:
        return f"there is no GPU, and none of {tried} passed gate 2"
    last = max(refusals, key=lambda verdict: GATES.index(verdict.name))
    gate = GATES.index(last.name) + 1
    return f"there is no GPU, and none of {tried} passed gate {gate} ({last.reason})"


def four_gates(
    first: Verdict, examined: Iterable[Trial], confirmation: Confirmation
) -> tuple[Verdict, ...]:
    second = [trial.verdict for trial in examined if trial.verdict]
    counts = Counter(verdict.reason for verdict in second)
    shares = (f"{n} of {len(second)} replacements: {reason}" for reason, n in counts.items())
    reasons = "; ".join(shares) if len(counts) > 1 else second[0].reason
    return first, replace(second[0], reason=reasons), confirmation.model, confirmation.performance


class Summary:
    """Filled in as the work goes on, so that a target cut short still says what is known."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.capture: Capture | None = None
        self.trials: Mapping[Any, Trial] = {}
        self.unfinished = 0  # regions whose search the budget cut short

    @property
    def _screened(self) -> list[Trial]:
        return [t for t in self.trials.values() if t.stage == "screen" and t.proposer != "compiler"]

    def result(self, outcome: Outcome, reason: str, exit_code: int = 0) -> TargetResult:
        target, capture = self._target, self.capture
        result = TargetResult(target.name, target.path, target.kind, outcome, reason)
        if capture is None:
            return replace(result, exit_code=exit_code)
        return replace(
            result,
            library_calls=capture.library_calls,
            regions=self._regions(capture),
            rejected=rejections(self.trials.values()),
            inputs=capture.inputs,
            profile=_profile(capture),
            trials=len(self._screened),
            exit_code=exit_code,
        )

    def out_of_time(self, error: OutOfTime) -> TargetResult:
        reason = f"{error}: {LARGER_BUDGET}"
        if self.capture is None:
            return self.result("failed", reason, 3)
        return self.result("kept" if self.capture.environment.gpu else "unmeasured", reason, 3)

    def without_winners(self, expected_speedup: float | None) -> TargetResult:
        if self.unfinished and not self._screened:
            return self.out_of_time(OutOfTime("the budget ran out before any candidate was tried"))
        tried = f"{len(self._screened)} candidates"
        if self.unfinished:
            tried = f"the {tried} that the budget had time for"
        if self.capture and not self.capture.environment.gpu:
            return self.result("unmeasured", none_passed(tried, self.trials.values()))
        if expected_speedup:
            gain = f"would make the call only about {expected_speedup:.3f}x faster"
            return self.result("kept", f"the best of {tried} {gain}")
        return self.result("kept", f"none of {tried} was both correct and faster")

    def with_winners(
        self, winners: Sequence[Winner], first_gate: Verdict, confirmation: Confirmation
    ) -> TargetResult:
        gates = four_gates(first_gate, (winner.examined for winner in winners), confirmation)
        stopped = next((gate for gate in gates if not gate.passed), None)
        kernel_accuracy = [
            replace(each, output=f"{each.output} of {winner.region.kernels[-1]}")
            for winner in winners
            for each in winner.examined.accuracy
        ]
        return replace(
            self._conclude(stopped, len(winners)),
            gates=gates,
            cases=confirmation.cases,
            accuracy=confirmation.accuracy or tuple(kernel_accuracy),
            replacements=() if stopped else tuple(map(self._replacement, winners)),
        )

    def _conclude(self, stopped: Verdict | None, count: int) -> TargetResult:
        kernels = "1 replacement" if count == 1 else f"{count} replacements"
        if stopped is None:
            return self.result("improved", f"{kernels} passed all four gates")
        if stopped.status == "not-run":
            passed = f"{kernels} passed gates 1 to 3 in the Triton interpreter"
            return self.result("unmeasured", f"{passed}; {NO_PATCH}")
        reason = f"the {stopped.name} gate {_VERBS[stopped.status]} ({stopped.reason})"
        if self.capture and not self.capture.environment.gpu:
            return self.result("unmeasured", f"there is no GPU, and {reason}")
        return self.result("kept", reason, 3 if stopped.status == "inconclusive" else 0)

    def _replacement(self, winner: Winner) -> Replacement:
        assert self.capture
        region, plan = winner.region, winner.candidate.plan
        errors = [(a.baseline_error, a.optimized_error) for a in winner.examined.accuracy]
        return Replacement(
            region=winner.region.id,
            kernels=winner.region.kernels,
            file=str(patch.folder_of(self.capture) / patch.file_name(winner)),
            proposer=winner.candidate.proposer,
            description=winner.candidate.description + _range(winner),
            occurrences=len(winner.region.starts),
            baseline_ms=winner.baseline_ms,
            optimized_ms=winner.time_ms,
            scratch_bytes=count_scratch_bytes(plan, region.size_names),
            library_call=library_calls.describe(region.library) if region.library else None,
            errors=max(errors, key=lambda pair: pair[1], default=None),
            by_algebra=plan.scheme == "algebra",
        )

    def _regions(self, capture: Capture) -> tuple[RegionSummary, ...]:
        """Every kernel, and each longer region that had a candidate, by what it could save."""
        tried = [trial.region for trial in self._screened]
        shown = [r for r in capture.regions if len(r.kernels) == 1 or r.id in tried]
        shown.sort(key=lambda region: -roofline.saving_ms(capture, region))

        def total(region: Region, each_ms: float | None) -> float | None:
            return None if each_ms is None else each_ms * len(region.starts)

        return tuple(
            RegionSummary(
                id=region.id,
                kernels=region.kernels,
                occurrences=len(region.starts),
                time_ms=total(region, region.time_ms),
                limit_ms=total(region, roofline.limit_ms(capture, region)),
                trials=tried.count(region.id),
            )
            for region in shown
        )


def _range(winner: Winner) -> str:
    if not winner.below:
        return ""
    low, high = winner.below[-1].pointers, winner.region.pointers
    at = max(range(len(high)), key=lambda at: math.prod(high[at].shape) - math.prod(low[at].shape))
    return f"; verified for {list(low[at].shape)} to {list(high[at].shape)}"


def _profile(capture: Capture) -> Profile | None:
    if not capture.time_ms:
        return None
    limit = roofline.speedup_at_the_limit(capture)
    competing = roofline.speedup_at_the_limit(capture.with_library_regions())
    whole_ms, paces = roofline.whole_ms(capture), (capture.busy_ms, capture.eager_ms)
    return Profile(whole_ms, limit, capture.compile_s, competing, *paces)


_VERBS = {"failed": "refused the replacements", "inconclusive": "could not decide"}

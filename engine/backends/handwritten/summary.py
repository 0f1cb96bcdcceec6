"""Turns what happened to one hand-written kernel into its result."""

from collections.abc import Sequence
from dataclasses import replace

from kernelopt.engine.backends.handwritten.study import ORIGINAL, KernelStudy, KernelWinner
from kernelopt.engine.backends.inductor.summary import NO_PATCH, four_gates, none_passed, rejections
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.types import (
    Outcome,
    RegionSummary,
    Replacement,
    Target,
    TargetResult,
    Verdict,
)
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search.confirm import Confirmation
from kernelopt.engine.store.journal import Trial

_VERBS = {"failed": "refused the edit", "inconclusive": "could not decide"}


class KernelSummary:
    """Filled in as the work goes on, so that a kernel cut short still says what is known."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.has_gpu = False
        self.studies: list[KernelStudy] = []
        self.left_out: list[str] = []  # why, for each recorded case that was not searched

    def result(self, outcome: Outcome, reason: str, exit_code: int = 0) -> TargetResult:
        target, studies = self._target, self.studies
        notes = dict.fromkeys(note for study in studies for note in study.notes)
        return TargetResult(
            *(target.name, target.path, target.kind, outcome, "; ".join([reason, *notes])),
            regions=tuple(map(_region, studies)),
            rejected=rejections(trial for study in studies for trial in study.trials.values()),
            inputs=self._inputs() if studies else "",
            trials=self._tried,
            exit_code=exit_code,
        )

    def never_ran(self) -> TargetResult:
        reason = (
            f"nothing launched it in {self._commands}. Have a command call it at realistic "
            "sizes, or add one that does to .github/kernelopt.yml:\n"
            "targets:\n  - command: python benchmarks/bench.py"
        )
        return self.result("skipped", reason)

    def nothing_searchable(self) -> TargetResult:
        return self.result("skipped", self.left_out[0])

    def out_of_time(self, error: OutOfTime) -> TargetResult:
        outcome: Outcome = "kept" if self.has_gpu else "unmeasured"
        reason = f"{error}: give it a larger budget"
        return self.result(outcome if self.studies else "failed", reason, 3)

    def without_winners(self) -> TargetResult:
        tried = pluralize(self._tried, "edit")
        if not self.has_gpu:
            trials = (trial for study in self.studies for trial in study.trials.values())
            return self.result("unmeasured", none_passed(tried, trials))
        return self.result("kept", f"none of {tried} was both correct and faster")

    def with_winners(
        self, winners: Sequence[KernelWinner], first_gate: Verdict, confirmation: Confirmation
    ) -> TargetResult:
        gates = four_gates(first_gate, (winner.examined for winner in winners), confirmation)
        stopped = next((gate for gate in gates if not gate.passed), None)
        return replace(
            self._conclude(stopped, winners),
            gates=gates,
            cases=confirmation.cases,
            accuracy=confirmation.accuracy or winners[0].examined.accuracy,
            replacements=() if stopped else tuple(map(_replacement, winners)),
        )

    def _conclude(self, stopped: Verdict | None, winners: Sequence[KernelWinner]) -> TargetResult:
        edits = pluralize(len(winners), "edit")
        if stopped is None:
            return self.result("improved", f"{edits} passed all four gates")
        if stopped.status == "not-run":
            what = "; ".join(dict.fromkeys(winner.edit.description for winner in winners))
            passed = f"{edits} ({what}) passed gates 1 to 3 in the Triton interpreter"
            return self.result("unmeasured", f"{passed}; {NO_PATCH}")
        reason = f"the {stopped.name} gate {_VERBS[stopped.status]} ({stopped.reason})"
        if not self.has_gpu:
            return self.result("unmeasured", f"there is no GPU, and {reason}")
        return self.result("kept", reason, 3 if stopped.status == "inconclusive" else 0)

    @property
    def _tried(self) -> int:
        return sum(len(_screened(study)) for study in self.studies)

    @property
    def _commands(self) -> str:
        return " or ".join(f"`{command}`" for command in self._target.commands)

    def _inputs(self) -> str:
        cases = "; ".join(dict.fromkeys(str(study.case) for study in self.studies))
        inputs = f"recorded from {self._commands}: {cases}"
        return (
            f"{inputs}. Other calls were left out: {self.left_out[0]}" if self.left_out else inputs
        )


def _screened(study: KernelStudy) -> list[Trial]:
    trials = study.trials.items()
    return [trial for (edit, stage), trial in trials if stage == "screen" and edit != ORIGINAL.id]


def _region(study: KernelStudy) -> RegionSummary:
    original, case = study.trial(ORIGINAL), study.case
    time_ms = original.time_ms if original else None
    return RegionSummary(case.id, (case.launch.kernel,), 1, time_ms, None, len(_screened(study)))


def _replacement(winner: KernelWinner) -> Replacement:
    case, edit = winner.case, winner.edit
    return Replacement(
        region=case.id,
        kernels=(case.launch.kernel,),
        file=case.call.path,
        proposer=edit.proposer,
        description=edit.description,
        occurrences=1,
        baseline_ms=winner.baseline_ms,
        optimized_ms=winner.time_ms,
    )

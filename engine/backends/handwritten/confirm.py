"""Gates 3 and 4 for edits, in a process that imports the patched checkout and has seen no other."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelopt.engine.backends.handwritten.study import Desk, KernelWinner
from kernelopt.engine.core.edit_protocol import ExamineEdit, ListLaunches, Replay, TimeEdit
from kernelopt.engine.core.measurements import Examination, Timings
from kernelopt.engine.core.recording import Call, Case
from kernelopt.engine.core.types import CaseTiming, Verdict
from kernelopt.engine.gates import model, numeric, performance
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.search.confirm import (
    NO_GPU,
    Confirmation,
    casualty,
    measure,
    not_reached,
    undisturbed,
)
from kernelopt.engine.store.checkout import Checkout


class Confirmer:
    def __init__(self, desk: Desk, before: Checkout, after: Checkout) -> None:
        self._desk, self._before, self._worker = desk, before, desk.pool.confirmer
        self._root = after.lay_out(Path(tempfile.mkdtemp(dir=desk.workspace.staged)))

    def run(
        self, winners: Sequence[KernelWinner], cases: Sequence[Case], recorded: Sequence[Case]
    ) -> Confirmation:
        """`cases` were searched, and pay for the guard even without an edit.

        Of `recorded`, any that a guard lets through is checked too.
        """
        clock = self._desk.workspace.clock
        edited = {winner.case.call.id: winner.case.call for winner in winners}
        files = {call.path for call in edited.values()}
        others = {c.call.id: c.call for c in cases if c.call.path in files}
        guarded = {winner.case.id for winner in winners}
        admitted = edited | {case.call.id: case.call for case in recorded if case.id in guarded}
        try:
            clock.say("checking the patched checkout (gate 3)")
            verdict, examinations = self._examine(winners, [*admitted.values()])
        except WorkerFailed as failure:
            return Confirmation(casualty("model", failure), not_reached("performance"))
        accuracy = numeric.summarize_accuracy(examinations)
        if not verdict.passed:
            return Confirmation(verdict, not_reached("performance"), accuracy)
        if not self._desk.environment.gpu:
            return Confirmation(verdict, NO_GPU, accuracy)
        clock.say("timing it against the code as it stood (gate 4)")
        try:
            unedited = [call for call in others.values() if call.id not in edited]
            speed, timed = self._measure([*edited.values()], unedited)
        except WorkerFailed as failure:
            speed, timed = casualty("performance", failure), ()
        return Confirmation(verdict, speed, accuracy, timed)

    def _replay(self, call: Call) -> Replay:
        baseline = (self._before.read(call.path) or b"").decode()
        return Replay(str(self._root), call, self._desk.target.kind, baseline, None)

    def _examine(
        self, winners: Sequence[KernelWinner], calls: Sequence[Call]
    ) -> tuple[Verdict, list[Examination]]:
        examinations = []
        for call in calls:
            replay = self._replay(call)
            launches = self._worker.ask(ListLaunches(replay))
            for winner in (each for each in winners if each.case.call.id == call.id):
                if not self._desk.adapter.took_effect(winner.case, winner.edit, launches):
                    return failed("model", "launch", f"{winner.case} does not use the edit"), []
            examinations.append(self._worker.ask(ExamineEdit(replay, fresh_seed(), False)))
            if not (verdict := model.judge(examinations[-1])).passed:
                return verdict, examinations
        reason = f"{verdict.reason}, through the patched checkout; every edit took effect"
        return replace(verdict, reason=reason), examinations

    def _measure(
        self, edited: Sequence[Call], unedited: Sequence[Call]
    ) -> tuple[Verdict, tuple[CaseTiming, ...]]:
        def time_one(call: Call) -> Timings:
            replay = self._replay(call)
            return undisturbed(lambda n: self._worker.ask(TimeEdit(replay, fresh_seed(), n)))

        def time(calls: Sequence[Call]) -> Timings:
            each = [time_one(call) for call in calls]
            blocks = tuple(blocks for timings in each for blocks in timings.cases)
            return Timings(blocks, max((timings.busy_share for timings in each), default=0.0))

        clock, least = self._desk.workspace.clock, self._desk.settings.min_speedup
        verdict, cases = measure(lambda: time(edited), self._worker.close, clock, least)
        for case in map(performance.summarize, time(unedited if verdict.passed else ()).cases):
            if case.speedup_high < 1 - case.noise:
                detail = f"{case.speedup:.3f}x on {case.case}, which only pays for the guard"
                return failed("performance", "regression", detail), (*cases, case)
        return verdict, cases

"""A checkout with edited kernels, as gates 3 and 4 import, examine and time it."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelopt.engine.backends.handwritten.edits import style
from kernelopt.engine.backends.handwritten.rows.plan import takes_in
from kernelopt.engine.backends.handwritten.rows.search import Widened
from kernelopt.engine.backends.handwritten.site import CaseSite, CaseWinner
from kernelopt.engine.core.edit_protocol import ExamineEdit, ListLaunches, Replay, TimeEdit
from kernelopt.engine.core.measurements import Timings
from kernelopt.engine.core.recording import Call, Case
from kernelopt.engine.core.types import CaseTiming, Verdict
from kernelopt.engine.gates import model
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.search.confirm import time_undisturbed
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.staged import Staged
from kernelopt.engine.store.checkout import Checkout


class StagedEdits(Staged):
    def __init__(
        self,
        evaluator: Evaluator,
        checkout: Checkout,
        winners: Sequence[CaseWinner],
        widened: Mapping[CaseSite, Widened],  # each winner's edit as it is written
        tuned: Sequence[Case],  # these pay for a guard in their file, even without an edit
        recorded: Sequence[Case],  # any of these that a guard lets through is examined too
    ) -> None:
        patch, written = {}, {it.site: widened[it.site].edit for it in winners}
        for path, site in {each.site.case.call.path: each.site for each in winners}.items():
            edits = {it.case: edit for it, edit in written.items() if it.case.call.path == path}
            rendered = site.render(site.source, edits, evaluator.context.environment)
            patch[path] = style.keep(site.source, site.stamp(rendered, checkout)).encode()
        choices = [(winner.site, winner.candidate) for winner in winners]
        super().__init__(evaluator, choices, checkout.patched(patch))
        self._before, self._winners = checkout, winners
        folder = tempfile.mkdtemp(dir=self._context.workspace.staged)
        self._root = self.checkout.lay_out(Path(folder))
        guarded = {winner.site.id for winner in winners}
        guarded |= {c.id for c in recorded for it, edit in written.items() if takes_in(it, edit, c)}
        self._ragged = {it: widened[it].ragged for it in written if widened[it].ragged}
        self._edited = _calls_of(winner.site.case for winner in winners)
        self._guarded = self._edited | _calls_of(case for case in recorded if case.id in guarded)
        others = (case for case in tuned if case.call.id not in self._edited)
        self._unedited = _calls_of(case for case in others if case.call.path in patch)

    def load(self, *, swap: bool = False) -> None:
        if swap:  # each request imports what it needs, but no module can be imported twice
            self._worker.close()

    def judge_loaded(self) -> Verdict:
        # A resized call goes first, since Helion compiles for the first sizes that it sees.
        checks = [(site.case.call, resizing, {site}) for site, resizing in self._ragged.items()]
        for call in self._guarded.values():
            checks.append(
                (call, None, {w.site for w in self._winners if w.site.case.call.id == call.id})
            )
        for call, resizing, sites in checks:
            replay = replace(self._replay(call), resizing=resizing)
            launches = self._worker.ask(ListLaunches(replay))
            for winner in (each for each in self._winners if each.site in sites):
                if not winner.site.took_effect(winner.candidate, launches):
                    return failed("model", "launch", f"{winner.site.case} does not use the edit")
            self.examinations.append(self._worker.ask(ExamineEdit(replay, fresh_seed(), False)))
            if not (verdict := model.judge(self.examinations[-1])).passed:
                return verdict
        reason = f"{verdict.reason}, through the patched checkout; every edit took effect"
        return replace(verdict, reason=reason)

    def time(self) -> Timings:
        return self._time(self._edited.values())

    def time_unchanged(self) -> Timings:
        return self._time(self._unedited.values())

    def peak_bytes(self, cases: Sequence[CaseTiming]) -> int:
        pairs = zip(self._edited.values(), cases, strict=True)
        return max(call.nbytes + (case.baseline_peak_bytes or 0) for call, case in pairs)

    def _replay(self, call: Call) -> Replay:
        baseline = (self._before.read(call.path) or b"").decode()
        return Replay(str(self._root), call, self._context.target.kind, baseline, None)

    def _time(self, calls: Iterable[Call]) -> Timings:
        def time(replay: Replay) -> Timings:
            return time_undisturbed(lambda n: self._worker.ask(TimeEdit(replay, fresh_seed(), n)))

        each = [time(self._replay(call)) for call in calls]
        blocks = tuple(blocks for timings in each for blocks in timings.cases)
        return Timings(blocks, max((timings.busy_share for timings in each), default=0.0))


def _calls_of(cases: Iterable[Case]) -> dict[str, Call]:
    return {case.call.id: case.call for case in cases}

"""Puts sets of one target's winners before gates 3 and 4, for `bisection` to choose among."""

from collections.abc import Callable, Sequence

from kernelopt.engine.backends.inductor.patch import Staged
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.protocol import ExamineModel, Launches, SwapPatch, TimeModel
from kernelopt.engine.core.types import CaseTiming, Settings, Verdict
from kernelopt.engine.gates import model, performance
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.search import roofline
from kernelopt.engine.search.confirm import Confirmation, casualty, confirm
from kernelopt.engine.search.study import Winner


class ModelJury:
    """Probes reuse the process of the confirmation before them, whose baseline is compiled."""

    def __init__(
        self,
        worker: Worker,
        clock: Clock,
        capture: Capture,
        settings: Settings,
        stage: Callable[[Sequence[Winner]], Staged],
        displaced_ms: float = 0.0,  # what the replacements that the winners displace have saved
    ) -> None:
        self._worker, self._clock, self._capture = worker, clock, capture
        self._settings, self._stage, self._displaced_ms = settings, stage, displaced_ms
        self._is_used = self._has_model = False

    def expected_speedup(self, winners: Sequence[Winner]) -> float:
        saved_ms = sum(winner.saving_ms for winner in winners) - self._displaced_ms
        return roofline.speedup_from(self._capture, saved_ms)

    def is_worth_confirming(self, winners: Sequence[Winner]) -> bool:
        # Search timings are only estimates, so a near miss still gets its confirmation.
        too_small = self.expected_speedup(winners) - 1 < (self._settings.min_speedup - 1) / 2
        return bool(winners) and not (self._capture.environment.gpu and too_small)

    def confirm(self, winners: Sequence[Winner]) -> Confirmation:
        if self._is_used:
            self._worker.close()
        self._is_used, staged = True, self._stage(winners)
        found = confirm(
            self._worker, self._clock, self._capture, staged.request, staged.files, self._settings
        )
        self._has_model = found.model.rule not in ("error", "crash", "timeout", "memory")
        return found

    def examine(self, winners: Sequence[Winner]) -> Verdict:
        self._clock.say(f"trying {len(winners)} of the replacements, to find the one that fails")
        staged = self._stage(winners)
        try:
            launches = self._load(staged)
            examination = self._worker.ask(ExamineModel(fresh_seed(), "model"))
        except WorkerFailed as failure:
            self._has_model = False
            return casualty("model", failure)
        return model.judge_patched(launches, staged.files, examination)

    def time(self, winners: Sequence[Winner]) -> Sequence[CaseTiming]:
        self._clock.say(f"timing {len(winners)} of the replacements, to find one that loses time")
        self._load(self._stage(winners))
        return [*map(performance.summarize, self._worker.ask(TimeModel(fresh_seed())).cases)]

    def _load(self, staged: Staged) -> Launches:
        if self._has_model:
            return self._worker.ask(SwapPatch(staged.request.folder))
        self._worker.close()
        launches = self._worker.ask(staged.request)
        self._has_model = True
        return launches

"""The search for one case of a kernel: what proposers see, and gates 1 and 2 for their edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from kernelopt.engine.backends.handwritten.adapter import Adapter
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamper
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.core import codec
from kernelopt.engine.core.edit_protocol import (
    AskAdapter,
    ExamineEdit,
    Replay,
    SanitizeEdit,
    ScreenEdit,
)
from kernelopt.engine.core.measurements import Binary, Screening
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Call, Case, Edit
from kernelopt.engine.core.types import Environment, Settings, Target
from kernelopt.engine.gates import correctness, numeric
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S, WorkerPool, fresh_seed
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.search.confirm import casualty
from kernelopt.engine.search.evaluate import EXAMINE_TIMEOUT_S, SCREEN_TIMEOUT_S
from kernelopt.engine.search.study import LEAST_SPEEDUP, MOST_FINALISTS
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal, Stage, Trial

ORIGINAL = Edit("author", "the code as it stands")


@dataclass(frozen=True)
class Desk:
    """What all the studies of one kernel share."""

    workspace: Workspace
    pool: WorkerPool
    journal: Journal
    settings: Settings
    environment: Environment
    target: Target
    adapter: Adapter
    retired: tuple[Finding, ...] = ()  # the stale edits that this run took out

    def stamp(self, checkout: Checkout, call: Call, before: str, after: str) -> str:
        """Return a rendered version of the call's file with working guards."""
        return Stamper(self.pool.runner, checkout, call.path, call.home).stamp(before, after)


@dataclass(frozen=True)
class KernelWinner:
    """An edit that passed gates 1 and 2."""

    case: Case
    edit: Edit
    examined: Trial
    baseline_ms: float = 0.0  # both stay 0 without a GPU
    time_ms: float = 0.0


class KernelStudy:
    def __init__(self, desk: Desk, case: Case, source: str, seconds: float) -> None:
        self.desk, self.case, self.source = desk, case, source
        self.environment, self.settings = desk.environment, desk.settings
        self.memory = desk.workspace.tuning_cache
        self.has_gpu = desk.environment.gpu is not None
        self.notes: list[str] = []
        self.trials: dict[tuple[str, Stage], Trial] = {}
        self._deadline = self.desk.workspace.clock.elapsed_s + seconds
        self._edits: dict[str, Edit] = {}
        self._rendered: dict[str, str] = {ORIGINAL.id: source}
        self._stamped = dict(self._rendered)
        self._checkout = Checkout(desk.workspace.root)

    def time_left_s(self) -> float:
        return self._deadline - self.desk.workspace.clock.elapsed_s

    def allow(self, seconds: float) -> None:
        """From now, in place of the time that it had."""
        self._deadline = self.desk.workspace.clock.elapsed_s + seconds

    def was_tried(self, edit: Edit) -> bool:
        return (edit.id, "screen") in self.trials

    def trial(self, edit: Edit) -> Trial | None:
        return self.trials.get((edit.id, "screen"))

    def ranking(self) -> list[tuple[Edit, float]]:
        """Those that came through the screen: fastest first, or latest first without a GPU."""
        tried = ((edit, self.trial(edit)) for edit in reversed(self._edits.values()))
        timed = [(edit, t.time_ms or 0.0) for edit, t in tried if t and not t.verdict]
        return sorted(timed, key=lambda pair: pair[1])

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def ask(self, question: dict[str, Any], timeout_s: float | None = None) -> dict[str, Any]:
        """May raise `WorkerFailed`."""
        return self.desk.pool.runner.ask(AskAdapter(self.replay(ORIGINAL), question), timeout_s)

    def rendered(self, edit: Edit) -> str:
        """The user's file with this edit alone. It can be compiled, and its guard is shut."""
        if edit.id not in self._rendered:
            text = self.desk.adapter.render(self.source, {self.case: edit}, self.environment)
            self._rendered[edit.id] = text
        return self._rendered[edit.id]

    def compile(self, jobs: Sequence[KernelJob]) -> tuple[Binary, ...]:
        timeout_s = min(COMPILE_TIMEOUT_S, max(self.time_left_s(), 5.0))
        return self.desk.pool.compile(jobs, self.environment, timeout_s, drop_stragglers=True)

    @cached_property
    def baseline_ms(self) -> float | None:
        """The GPU's time for the function as it stands, measured as the edits' is."""
        if trial := self._recall(ORIGINAL, "screen"):
            return trial.time_ms
        screening = self.desk.pool.runner.ask(ScreenEdit(self.replay(ORIGINAL)))
        return self._record(ORIGINAL, "screen", time_ms=screening.time_ms).time_ms

    def run(self) -> None:
        _ = self.baseline_ms  # first, so that no candidate's timeout covers the baseline's tuning
        for proposer in self.desk.adapter.proposers:
            batches = proposer(self)
            while self.time_left_s() > 0 and (batch := next(batches, None)) is not None:
                self.screen(batch)

    def screen(self, edits: Sequence[Edit]) -> None:
        """Gate 1, a cheap look at the outputs, and a time that serves only to rank."""
        adapter, admitted = self.desk.adapter, []
        for edit in {edit.id: edit for edit in edits if not self.was_tried(edit)}.values():
            self._edits[edit.id] = edit
            try:
                if not self._recall(edit, "screen"):
                    adapter.check(self.source, self.case, edit)
                    admitted.append((edit, adapter.jobs(self, edit)))
            except Refusal as refusal:
                self._record(edit, "screen", verdict=refusal.verdict("static"))
        if not admitted:
            return
        before = self._original_binaries
        built = iter(self.compile([job for _, jobs in admitted for job in jobs]))
        with self.desk.pool.runner.keep_gpu_lock():
            for edit, jobs in admitted:
                if self.time_left_s() <= 0:
                    return
                run = partial(self._run_screen, edit)
                self.screen_built(edit, [next(built) for _ in jobs], before, run)

    def _run_screen(self, edit: Edit, timeout_s: float) -> Screening:
        return self.desk.pool.runner.ask(ScreenEdit(self.replay(edit)), timeout_s)

    def screen_built(
        self,
        edit: Edit,
        built: Sequence[Binary],
        before: Sequence[Binary],
        run: Callable[[float], Screening],
    ) -> Trial:
        """The rest of the screen, once the edit is compiled. `run` is given a timeout."""
        self._edits[edit.id] = edit
        if trial := self._recall(edit, "screen"):
            return trial
        try:
            self.desk.adapter.check_binaries(edit, built, before)
            # A thousand times its own time.
            screening = run(SCREEN_TIMEOUT_S + (self.baseline_ms or 0.0))
        except Refusal as refusal:
            return self._record(edit, "screen", verdict=refusal.verdict("static"))
        except WorkerFailed as failure:
            return self._record(edit, "screen", verdict=casualty("correctness", failure))
        verdict = correctness.screen(screening)
        time_ms = None if verdict else screening.time_ms
        return self._record(edit, "screen", verdict=verdict, time_ms=time_ms)

    def examine(self, edit: Edit) -> Trial:
        """Gate 2, for an edit that came through the screen."""
        pool = self.desk.pool
        try:
            replay = self.replay(edit)
            if trial := self._recall(edit, "gates"):
                return trial
            examination = pool.runner.ask(
                ExamineEdit(replay, fresh_seed(), True), EXAMINE_TIMEOUT_S
            )
        except WorkerFailed as failure:
            return self._record(edit, "gates", verdict=casualty("correctness", failure))
        verdict = correctness.judge(examination, generated=False)
        if verdict.passed and self.has_gpu:
            verdict = pool.sanitizer.confirm(verdict, SanitizeEdit(replay))
        accuracy = numeric.summarize_accuracy([examination])
        return self._record(edit, "gates", verdict=verdict, accuracy=accuracy)

    def winner(self) -> KernelWinner | None:
        """The fastest edit that passes gate 2."""
        baseline_ms = self.baseline_ms or 0.0
        least = max(LEAST_SPEEDUP, self.settings.min_speedup)
        for edit, time_ms in self.ranking()[:MOST_FINALISTS]:
            if self.has_gpu and baseline_ms < least * time_ms:
                break
            self.desk.workspace.clock.say(f"checking {edit.description} (gate 2)")
            trial = self.examine(edit)
            if trial.verdict and trial.verdict.passed:
                return KernelWinner(self.case, edit, trial, baseline_ms, time_ms)
        return None

    @cached_property
    def _original_binaries(self) -> tuple[Binary, ...]:
        return self.desk.pool.compile(self.desk.adapter.jobs(self, None), self.environment)

    def replay(self, edit: Edit) -> Replay:
        """May raise `WorkerFailed`."""
        root, call = str(self.desk.workspace.root), self.case.call
        if edit.id not in self._stamped:
            texts = self.source, self.rendered(edit)
            self._stamped[edit.id] = self.desk.stamp(self._checkout, call, *texts)
        return Replay(root, call, self.case.launch.kind, self.source, self._stamped[edit.id])

    def _key(self, edit: Edit, stage: Stage) -> str:
        """A trial holds only for its text, and a verdict only for the fingerprint in its guard."""
        text = self._stamped.get(edit.id, self.source) if stage == "gates" else self.source
        return codec.digest([text, self.environment.gpu, edit.id])

    def _recall(self, edit: Edit, stage: Stage) -> Trial | None:
        desk, key = self.desk, self._key(edit, stage)
        if trial := desk.journal.trial(desk.target.name, self.case.id, key, stage):
            self.trials[edit.id, stage] = trial
        return trial

    def _record(self, edit: Edit, stage: Stage, **found: Any) -> Trial:
        origin = (self._key(edit, stage), stage, edit.proposer, edit.description)
        trial = self.trials[edit.id, stage] = Trial(
            self.desk.target.name, self.case.id, *origin, **found
        )
        self.desk.journal.append(trial)
        return trial

"""Takes candidates for a region through gate 1, the screen and gate 2, journaling each trial."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.measurements import Binary, Capture
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region
from kernelopt.engine.core.protocol import (
    ExamineRegion,
    KernelJob,
    Regenerate,
    SanitizePlan,
    Screen,
)
from kernelopt.engine.core.types import Accuracy, Settings, Verdict
from kernelopt.engine.gates import correctness, numeric, static
from kernelopt.engine.gates.verdicts import Refusal, failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S, WorkerPool, fresh_seed
from kernelopt.engine.search.confirm import casualty
from kernelopt.engine.store.journal import Journal, Stage, Trial

SCREEN_TIMEOUT_S = 20.0
EXAMINE_TIMEOUT_S = 120.0
MOST_SPILLED_BYTES = 256


class Evaluator:
    def __init__(
        self,
        target: str,
        capture: Capture,
        pool: WorkerPool,
        journal: Journal,
        settings: Settings | None = None,
    ) -> None:
        self._target, self._pool, self._journal = target, pool, journal
        self.capture, self.settings = capture, settings or Settings()
        self.trials: dict[tuple[str, str, Stage], Trial] = journal.trials_of(target)
        self._originals: dict[str, tuple[Binary, ...]] = {}
        self._regenerated: dict[str, dict[str, LaunchPlan]] = {}

    def screen(
        self,
        region: Region,
        candidates: Sequence[Candidate],
        time_left_s: Callable[[], float],
        *,
        prunes: bool = False,
    ) -> Iterator[tuple[Candidate, Trial]]:
        """Gate 1, a cheap look at the output, and a time that serves only to rank.

        With `prunes`, a kernel that spills much of its state is not worth its time on the GPU.
        """
        admitted = []
        for candidate in candidates:
            if trial := self._recall(region, candidate, "screen"):
                yield candidate, trial
            elif verdict := _refusal(self._check_plan, region, candidate.plan):
                yield candidate, self._record(region, candidate, "screen", verdict=verdict)
            else:
                admitted.append(candidate)
        if not admitted or time_left_s() <= 0:
            return
        timeout_s = min(COMPILE_TIMEOUT_S, max(time_left_s(), 5.0))
        compiled = list(self._compile(region, admitted, timeout_s))
        screened = []
        with self._pool.runner.keep_gpu_lock():
            for candidate, binaries in zip(admitted, compiled, strict=True):
                if time_left_s() <= 0:
                    break
                if prunes and self.capture.environment.gpu and (verdict := _spills(binaries)):
                    trial = self._record(region, candidate, "screen", verdict=verdict)
                else:
                    trial = self._screen_compiled(region, candidate, binaries)
                screened.append((candidate, trial))
        yield from screened

    def _check_plan(self, region: Region, plan: LaunchPlan) -> None:
        static.check_plan(region, plan)
        if peak_bytes := self.capture.peak_bytes:
            static.check_memory(region, plan, peak_bytes, self.settings.max_memory_growth)

    def baseline_ms(self, region: Region) -> float | None:
        """The compiler's own launches, timed as the candidates are."""
        original = Candidate(region.baseline, "compiler", "the compiler's own kernels")
        trial = self._recall(region, original, "screen")
        if trial is None:
            time_ms = self._pool.runner.ask(Screen(region.id, None)).time_ms
            trial = self._record(region, original, "screen", time_ms=time_ms)
        return trial.time_ms

    def examine(self, region: Region, candidate: Candidate) -> Trial:
        """Gate 2, for a finalist."""
        if trial := self._recall(region, candidate, "gates"):
            return trial
        request = ExamineRegion(region.id, candidate.plan, fresh_seed())
        try:
            examination = self._pool.runner.ask(request, EXAMINE_TIMEOUT_S)
        except WorkerFailed as failure:
            return self._record(
                region, candidate, "gates", verdict=casualty("correctness", failure)
            )
        verdict = correctness.judge(examination, generated=True)
        if verdict.passed and self.capture.environment.gpu:
            verdict = self._pool.sanitizer.confirm(verdict, bare(region, candidate.plan))
        accuracy = numeric.summarize_accuracy([examination])
        return self._record(region, candidate, "gates", verdict=verdict, accuracy=accuracy)

    def has_regenerated(self, options: dict[str, Any]) -> bool:
        return codec.digest(options) in self._regenerated

    def regenerate(self, options: dict[str, Any]) -> dict[str, LaunchPlan]:
        """One compile of the whole model serves all its regions."""
        key = codec.digest(options)
        if key not in self._regenerated:
            timeout_s = COMPILE_TIMEOUT_S + 3 * self.capture.compile_s
            try:
                self._regenerated[key] = self._pool.runner.ask(Regenerate(options), timeout_s)
            except WorkerFailed:  # Inductor does not support every option everywhere
                self._regenerated[key] = {}
        return self._regenerated[key]

    def _compile(
        self, region: Region, candidates: Sequence[Candidate], timeout_s: float
    ) -> Iterator[tuple[Binary, ...]]:
        environment = self.capture.environment
        if region.id not in self._originals:
            self._originals[region.id] = self._pool.compile(_jobs(region.baseline), environment)
        jobs = [job for candidate in candidates for job in _jobs(candidate.plan)]
        unique = {codec.digest(job): job for job in jobs}
        built = self._pool.compile([*unique.values()], environment, timeout_s, drop_stragglers=True)
        binaries = dict(zip(unique, built, strict=True))
        for candidate in candidates:
            yield tuple(binaries[codec.digest(job)] for job in _jobs(candidate.plan))

    def _screen_compiled(
        self, region: Region, candidate: Candidate, binaries: tuple[Binary, ...]
    ) -> Trial:
        original = self._originals[region.id]
        if verdict := _refusal(static.check_binaries, region, binaries, original, candidate.plan):
            return self._record(region, candidate, "screen", verdict=verdict)
        steps = [(step.arguments, step.grid, step.constants) for step in candidate.plan.steps]
        binary = codec.digest([[b.digest for b in binaries], steps, candidate.plan.scratch])
        earlier = [t for (r, _, _), t in self.trials.items() if r == region.id]
        if twin := next((trial for trial in earlier if trial.binary == binary), None):
            return self._record(region, candidate, "screen", twin.verdict, twin.time_ms, binary)
        best_ms = min((trial.time_ms for trial in earlier if trial.time_ms), default=None)
        timeout_s = SCREEN_TIMEOUT_S + (region.time_ms or 0.0)  # a thousand times its own time
        try:
            screening = self._pool.runner.ask(Screen(region.id, candidate.plan, best_ms), timeout_s)
        except WorkerFailed as failure:
            return self._record(
                region, candidate, "screen", casualty("correctness", failure), binary=binary
            )
        in_tf32 = bool(region.library and region.library.allows_tf32)
        verdict = correctness.screen(screening, in_tf32=in_tf32)
        time_ms = None if verdict else screening.time_ms
        return self._record(region, candidate, "screen", verdict, time_ms, binary)

    def _recall(self, region: Region, candidate: Candidate, stage: Stage) -> Trial | None:
        trial = self._journal.trial(self._target, region.id, candidate.id, stage)
        if trial:
            self.trials[region.id, candidate.id, stage] = trial
        return trial

    def _record(
        self,
        region: Region,
        candidate: Candidate,
        stage: Stage,
        verdict: Verdict | None = None,
        time_ms: float | None = None,
        binary: str = "",
        accuracy: tuple[Accuracy, ...] = (),
    ) -> Trial:
        origin = (candidate.id, stage, candidate.proposer, candidate.description)
        trial = Trial(self._target, region.id, *origin, verdict, time_ms, binary, accuracy)
        self.trials[region.id, candidate.id, stage] = trial
        self._journal.append(trial)
        return trial


def _jobs(plan: LaunchPlan) -> list[KernelJob]:
    return [KernelJob(step, source=plan.source, wants_resources=True) for step in plan.steps]


def _spills(binaries: Sequence[Binary]) -> Verdict | None:
    for binary in binaries:
        if binary.resources and binary.resources.stack_bytes > MOST_SPILLED_BYTES:
            detail = f"{binary.kernel} spills {binary.resources.stack_bytes} bytes for each thread"
            return failed("static", "spills", detail)
    return None


def _refusal(check: Callable[..., None], *arguments: object) -> Verdict | None:
    try:
        check(*arguments)
    except Refusal as refusal:
        return refusal.verdict("static")
    return None


def bare(region: Region, plan: LaunchPlan) -> SanitizePlan:
    buffers = tuple((buffer.dtype, buffer.numel) for buffer in region.buffers)
    pointers = tuple((pointer.buffer, pointer.offset) for pointer in region.pointers)
    return SanitizePlan(plan, buffers, pointers, region.sizes)

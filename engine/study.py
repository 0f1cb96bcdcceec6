"""The search for one region: what proposers see, and the loop that gives each its turn."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine import analyse
from kernelopt.engine.evaluate import Evaluator
from kernelopt.engine.journal import Trial
from kernelopt.engine.plan import Candidate, LaunchPlan, Region

LEAST_SPEEDUP = 1.02  # a smaller gain in a search timing is as likely luck
MOST_FINALISTS = 3

# A proposer yields batches of candidates. Each batch is tried before it is asked for the next.
Proposer = Callable[["Study"], Iterator[Sequence[Candidate]]]


@dataclass(frozen=True)
class Winner:
    """A candidate that passed gates 1 and 2."""

    region: Region
    candidate: Candidate
    examined: Trial
    baseline_ms: float = 0.0  # both stay 0 without a GPU
    time_ms: float = 0.0

    @property
    def saving_ms(self) -> float:
        return (self.baseline_ms - self.time_ms) * len(self.region.starts)


class Study:
    def __init__(self, region: Region, evaluator: Evaluator, seconds: float) -> None:
        self.region = region
        self.has_gpu = evaluator.capture.environment.gpu is not None
        self._evaluator = evaluator
        self._deadline = time.monotonic() + seconds
        self.was_completed = False  # every proposer had its say
        self._tried: dict[str, tuple[Candidate, Trial]] = {}

    def time_left_s(self) -> float:
        return self._deadline - time.monotonic()

    def was_tried(self, candidate: Candidate) -> bool:
        return candidate.id in self._tried

    def ranking(self) -> list[tuple[Candidate, float]]:
        """Those that came through the screen: fastest first, or latest first without a GPU."""
        timed = [(c, t.time_ms or 0.0) for c, t in reversed(self._tried.values()) if not t.verdict]
        return sorted(timed, key=lambda pair: pair[1])

    def regenerate(self, options: dict[str, Any]) -> LaunchPlan | None:
        """This region as Inductor writes it under other options, if that is any different."""
        evaluator = self._evaluator
        if evaluator.has_regenerated(options) or evaluator.capture.compile_s < self.time_left_s():
            return evaluator.regenerate(options).get(self.region.id)
        return None

    def run(self, proposers: Sequence[Proposer]) -> None:
        for proposer in proposers:
            batches = proposer(self)
            while not self._is_over() and (batch := next(batches, None)) is not None:
                fresh = {c.id: c for c in batch if not self.was_tried(c)}
                if fresh:
                    self._evaluator.baseline_ms(self.region)
                for each in self._evaluator.screen(
                    self.region, [*fresh.values()], self.time_left_s
                ):
                    self._tried[each[0].id] = each
        self.was_completed = self.time_left_s() > 0

    def _is_over(self) -> bool:
        limit_ms = analyse.limit_ms(self._evaluator.capture, self.region)
        best_ms = min((time_ms for _, time_ms in self.ranking()), default=None)
        at_limit = limit_ms and best_ms and best_ms <= analyse.AT_THE_LIMIT * limit_ms
        return bool(at_limit) or self.time_left_s() <= 0

    def winner(self, to_beat_ms: float = 0.0) -> Winner | None:
        """The fastest candidate that passes gate 2, if it would save more than `to_beat_ms`."""
        for candidate, time_ms in self.ranking()[:MOST_FINALISTS]:
            baseline_ms = self._evaluator.baseline_ms(self.region) or 0.0
            saving_ms = (baseline_ms - time_ms) * len(self.region.starts)
            if self.has_gpu and (baseline_ms < LEAST_SPEEDUP * time_ms or saving_ms <= to_beat_ms):
                break
            trial = self._evaluator.examine(self.region, candidate)
            if trial.verdict and trial.verdict.passed:
                return Winner(self.region, candidate, trial, baseline_ms, time_ms)
        return None

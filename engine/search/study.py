"""The search for one region: what proposers see, and the loop that gives each its turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region, method_of
from kernelopt.engine.processes.pool import target_capability
from kernelopt.engine.search import roofline
from kernelopt.engine.search.evaluate import Evaluator
from kernelopt.engine.search.ranges import verified_below
from kernelopt.engine.store.journal import Trial
from kernelopt.engine.store.tuning_cache import CacheEntry, CacheKey, TuningCache

LEAST_SPEEDUP = 1.02  # a smaller gain in a search timing is as likely luck
MOST_FINALISTS = 3
LEAST_SHARE_LEFT = 0.002  # of the call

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
    below: tuple[Region, ...] = ()  # those of the region's smaller sizes that it passed at too

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        """For each dynamic size, the values that it was verified at."""
        return list(zip(*(each.sizes for each in (self.region, *self.below)), strict=True))

    @property
    def saving_ms(self) -> float:
        return (self.baseline_ms - self.time_ms) * replace(self.region, smaller=self.below).weight


@dataclass(frozen=True)
class Precedent:
    """How a region of the same family ended, earlier in this search."""

    plan: LaunchPlan  # the fastest
    distance: float  # its time over its limit


class Study:
    def __init__(
        self,
        region: Region,
        evaluator: Evaluator,
        clock: Clock,
        memory: TuningCache,
        seconds: float,
    ) -> None:
        self.region = region
        self.has_gpu = evaluator.capture.environment.gpu is not None
        self.capability = target_capability(evaluator.capture.environment)
        self.settings = evaluator.settings
        self._evaluator, self._clock, self._memory = evaluator, clock, memory
        self._deadline_s = clock.elapsed_s + seconds
        self._is_settled = False
        self.precedent: Precedent | None = None
        self.siblings: list[Study] = []  # earlier ones around the same library call
        self.was_completed = False  # every proposer had its say
        self._tried: dict[str, tuple[Candidate, Trial]] = {}

    def time_left_s(self) -> float:
        return self._deadline_s - self._clock.elapsed_s

    def recall(self) -> CacheEntry:
        card = self._evaluator.capture.environment.gpu
        return self._memory.get(CacheKey("model", self.region.family, card))

    def settle(self) -> None:
        """No other proposer needs a turn."""
        self._is_settled = True

    def ranking(self) -> list[tuple[Candidate, float]]:
        """Those that came through the screen: fastest first, or latest first without a GPU."""
        timed = [(c, t.time_ms or 0.0) for c, t in reversed(self._tried.values()) if not t.verdict]
        return sorted(timed, key=lambda pair: pair[1])

    def times_by_source(self) -> dict[str, float]:
        return {candidate.plan.source: ms for candidate, ms in reversed(self.ranking())}

    def speedup(self) -> float:
        """Of the fastest so far."""
        best_ms = min(self.times_by_source().values(), default=None)
        return (self._evaluator.baseline_ms(self.region) or 0.0) / best_ms if best_ms else 1.0

    def share_left(self) -> float:
        """How much of the whole call a kernel at the limit would still save."""
        capture, region = self._evaluator.capture, self.region
        left_ms = self._reached_ms() - (roofline.limit_ms(capture, region) or 0.0)
        return left_ms * region.weight / (roofline.whole_ms(capture) or 1.0)

    def distance(self) -> float:
        """The best time so far, the compiler's included, over the limit."""
        limit_ms = roofline.limit_ms(self._evaluator.capture, self.region)
        return self._reached_ms() / limit_ms if limit_ms else 1.0

    def _reached_ms(self) -> float:
        return min([self.region.time_ms or 0.0, *self.times_by_source().values()])

    def saving_ms(self, time_ms: float) -> float:
        return ((self._evaluator.baseline_ms(self.region) or 0.0) - time_ms) * self.region.weight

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
                self._screen([*{c.id: c for c in batch if c.id not in self._tried}.values()])
        self.was_completed = self.time_left_s() > 0

    def _screen(self, candidates: Sequence[Candidate]) -> None:
        if candidates and not self._tried:
            self._clock.say(f"searching {' + '.join(self.region.kernels)}")
            self._evaluator.baseline_ms(self.region)
        screened = self._evaluator.screen(self.region, candidates, self.time_left_s, prunes=True)
        for candidate, trial in screened:
            self._tried[candidate.id] = (candidate, trial)

    def _is_over(self) -> bool:
        return self._is_settled or self.time_left_s() <= 0 or self._is_at_the_limit()

    def _is_at_the_limit(self) -> bool:
        limit_ms = roofline.limit_ms(self._evaluator.capture, self.region)
        best_ms = min(self.times_by_source().values(), default=None)
        if not limit_ms or not best_ms:
            return False
        return best_ms <= roofline.AT_THE_LIMIT * limit_ms or self.share_left() < LEAST_SHARE_LEFT

    def finalists(self) -> list[tuple[Candidate, float]]:
        """The fastest of each source, since what gate 2 refuses is most often the source.

        Around a library call a config changes the source too, so there it is each method's.
        """
        best: dict[str, tuple[Candidate, float]] = {}
        for candidate, time_ms in self.ranking():
            if not self.has_gpu or self.saving_ms(LEAST_SPEEDUP * time_ms) > 0:
                method = method_of(candidate.description)
                kind = method if self.region.library else candidate.plan.source
                best.setdefault(kind, (candidate, time_ms))
        return list(best.values())[:MOST_FINALISTS]

    def winner(self) -> Winner | None:
        """The fastest finalist that passes gate 2."""
        for candidate, time_ms in self.finalists():
            trial = self._evaluator.examine(self.region, candidate)
            if not trial.verdict or not trial.verdict.passed:
                continue
            if (below := verified_below(self._evaluator, self.region, candidate)) is not None:
                baseline_ms = self._evaluator.baseline_ms(self.region) or 0.0
                return Winner(self.region, candidate, trial, baseline_ms, time_ms, below)
        return None

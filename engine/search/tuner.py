"""The tuner searches one site: it asks each proposer for candidates, and ranks them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Self

from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.roofline import AT_ROOFLINE, MIN_SHARE
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.store.journal import Trial

log = logging.getLogger(__name__)

MAX_FINALISTS = 3


class Tuner(Generic[S, C]):
    """A tuner holds the search of one site. Proposers read it to see how their candidates did."""

    def __init__(
        self, site: S, evaluator: Evaluator, seconds: float, earlier: Sequence[Self] = ()
    ) -> None:
        self.site, self.evaluator, self.context = site, evaluator, evaluator.context
        self.has_gpu = self.context.has_gpu
        self.earlier = earlier  # the tuners of this target's other sites, in the order they ran
        self.was_completed = False  # it did not run out of time
        self.trials: dict[str, tuple[C, Trial]] = {}
        self.batch: Sequence[C] = ()  # what it screens next; empty once the search has ended
        self._deadline_s = self.context.clock.elapsed_s + seconds
        self._stop_reason = ""

    def start(self, proposers: Sequence["Proposer[S, C]"]) -> None:
        self._batches = self._propose(proposers)
        self.batch = next(self._batches, ())

    def step(self) -> None:
        """Screen the batch. Only then is a proposer asked for the next."""
        if not self.trials:
            self.context.clock.say(f"searching {self.site.name}")
            self.baseline_ms()  # first, so that no candidate's timeout covers its autotuning
        for candidate, trial in self.evaluator.screen(
            self.site, self.batch, self.time_left_s, refuses_spills=True
        ):
            self.trials[candidate.id] = (candidate, trial)
        self.batch = next(self._batches, ())

    def _propose(self, proposers: Sequence["Proposer[S, C]"]) -> Iterator[Sequence[C]]:
        """Yield what is new. Without a GPU nothing can be ranked, so one stands for its batch."""
        for proposer in proposers:
            batches, count = proposer(self), len(self.trials)
            while not (why := self._why_over()) and (batch := next(batches, None)) is not None:
                if new := [*{it.id: it for it in batch if it.id not in self.trials}.values()]:
                    yield new if self.has_gpu else new[:1]
            name = f"{proposer.__module__.rpartition('.')[2]}.{proposer.__name__}"
            tried = f"{len(self.trials) - count} new candidates"
            log.debug("%s on %s: %s%s", name, self.site.name, tried, why and f", since {why}")
        self.was_completed = self.time_left_s() > 0

    def stop(self, reason: str) -> None:
        """End the search, so that no other proposer is asked."""
        self._stop_reason = reason

    def extend(self, seconds: float, latest_s: float) -> None:
        """Give back time that other sites took, but none past `latest_s` on the clock."""
        self._deadline_s = max(self._deadline_s, min(self._deadline_s + seconds, latest_s))

    def time_left_s(self) -> float:
        return self._deadline_s - self.context.clock.elapsed_s

    def baseline_ms(self) -> float:
        return self.evaluator.baseline_ms(self.site) or 0.0

    def ranking(self) -> list[tuple[C, float]]:
        """Return the screened candidates and their times: fastest first, and then latest first."""
        timed = [(c, t.time_ms or 0.0) for c, t in reversed(self.trials.values()) if not t.verdict]
        return sorted(timed, key=lambda pair: pair[1])

    def best_ms(self) -> float | None:
        return next((time_ms for _, time_ms in self.ranking()), None)

    def speedup(self) -> float:
        """Return the speedup of the fastest candidate so far, or 1.0 if there is none."""
        return self.baseline_ms() / best_ms if (best_ms := self.best_ms()) else 1.0

    def saving_ms(self, time_ms: float) -> float:
        return (self.baseline_ms() - time_ms) * self.site.weight

    def roofline_ratio(self) -> float:
        """Return the best time divided by the roofline time. 1.0 means that no gain is left."""
        return self._reached_ms() / self.site.roofline_ms if self.site.roofline_ms else 1.0

    def share_left(self) -> float:
        """Return the share of the whole call that a kernel at the roofline would still save."""
        left_ms = self._reached_ms() - (self.site.roofline_ms or 0.0)
        return left_ms * self.site.weight / (self.site.whole_ms or 1.0)

    def finalists(self) -> list[tuple[C, float]]:
        """Return the fastest of each group that beats the baseline, as gate 2 will try them."""
        best: dict[object, tuple[C, float]] = {}
        for candidate, time_ms in self.ranking():
            if not self.has_gpu or self.saving_ms(self.site.min_speedup * time_ms) > 0:
                best.setdefault(self.site.group_of(candidate), (candidate, time_ms))
        return list(best.values())[:MAX_FINALISTS]

    def find_winner(self) -> Winner[S, C] | None:
        """Return the fastest finalist that passes gate 2."""
        proven = (self.evaluator.prove(self.site, each) for each, _ in self.finalists())
        return next(filter(None, proven), None)

    def _reached_ms(self) -> float:
        return min([self.site.time_ms or 0.0, *(time_ms for _, time_ms in self.ranking())])

    def _why_over(self) -> str:
        if self._stop_reason or self.time_left_s() <= 0:
            return self._stop_reason or "its share of the budget is spent"
        roofline_ms, best_ms = self.site.roofline_ms, self.best_ms()
        if not roofline_ms or not best_ms:
            return ""
        is_close = best_ms <= AT_ROOFLINE * roofline_ms or self.share_left() < MIN_SHARE
        return "the best is at the roofline" if is_close else ""


# A proposer is a generator of batches of candidates.
Proposer = Callable[[Tuner[S, C]], Iterator[Sequence[C]]]

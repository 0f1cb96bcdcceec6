"""The scheduler tunes the sites that could save most, and picks winners that do not overlap.

Each site starts with the saving that its roofline would give. The best disjoint set under those
estimates is tuned, largest first, and each result replaces an estimate. So a kernel is not tuned
alone once its fusion with a neighbour has beaten all that it could give. Gate 2 follows
a few sites behind, so that the end of the budget costs only the smallest savings.

Most of a search is spent waiting for a few kernels to compile. So where there are cores to spare,
several sites are tuned in step, and their batches compile together.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.search import budget
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import C, S, Winner, choose_disjoint
from kernelopt.engine.search.tuner import Proposer, Tuner

log = logging.getLogger(__name__)

REACHABLE = 0.9  # of the saving at the roofline, which few kernels reach
MAX_UNPROVEN = 3  # tuned sites that wait for gate 2, since a later result may displace them


@dataclass
class Coverage:
    """Coverage says what a search did not get to."""

    left_out: list[str] = field(default_factory=list)  # a reason for each site that has no tuner
    is_cut_short: bool = False  # the budget ended some site's search


class Scheduler(Generic[S, C]):
    def __init__(
        self,
        sites: Sequence[S],
        proposers: Callable[[S], Sequence[Proposer[S, C]]],
        evaluator: Evaluator,
        coverage: Coverage,
        width: int = 1,  # how many sites may be tuned in step
    ) -> None:
        self._proposers, self._evaluator, self._coverage = proposers, evaluator, coverage
        self._clock, self._width = evaluator.context.clock, width
        self._savings = {site: REACHABLE * site.max_saving_ms for site in sites}
        self._tuners: dict[S, Tuner[S, C]] = {}
        self._running: dict[S, Tuner[S, C]] = {}
        self._winners: dict[S, Winner[S, C]] = {}
        self._proofs_s: list[float] = []
        self._tuning_ends_s = 0.0  # on the clock; the rest is for the gates

    def run(self, seconds: float) -> list[Winner[S, C]]:
        self._seconds = seconds
        with self._clock.limit(seconds), ignoring("the rest of the search", OutOfTime):
            if not self._evaluator.context.has_gpu:  # nothing can be estimated, so all are tuned
                while waiting := [site for site in self._savings if site not in self._tuners]:
                    self._start(waiting, self._time_to_tune_s(0))
                    while self._running:
                        self._advance()
            while self._step():
                self._clock.check()
        for site in self._chosen():  # with no winner, the time for gates 3 and 4 would go unused
            if site in self._tuners and not self._winners:
                self._prove(site)
        self._coverage.is_cut_short |= any(site not in self._winners for site in self._chosen())
        savings = {site: self._savings[site] for site in self._winners}
        return [self._winners[site] for site in choose_disjoint(savings)]

    def _chosen(self) -> list[S]:
        return sorted(choose_disjoint(self._savings), key=lambda site: -self._savings[site])

    def _step(self) -> bool:
        chosen = self._chosen()
        waiting = [site for site in chosen if site not in self._tuners]
        tuned = (site for site in chosen if site in self._tuners and site not in self._running)
        unproven = [site for site in tuned if site not in self._winners]
        available_s = self._time_to_tune_s(len(unproven) + len(self._running))
        self._tuning_ends_s = self._clock.elapsed_s + available_s
        ready = next(filter(self._may_start, waiting), None)
        may_start = ready is not None and available_s > 0
        if self._running and not may_start:
            self._advance()
        elif unproven and (not may_start or len(unproven) > MAX_UNPROVEN):
            with self._charge():
                if self._width > 1:  # one slow kernel must not cost all of them their proofs
                    self._evaluator.compile_references(unproven, self._clock.left_s / len(unproven))
                self._prove(unproven[0])
        elif ready:
            self._start([ready, *(site for site in waiting if site is not ready)], available_s)
        else:
            return False
        return True

    def _may_start(self, site: S) -> bool:
        """A site waits for those that it overlaps or resembles, since it learns from them."""
        return len(self._running) < self._width and all(
            site.calls.isdisjoint(other.calls) and site.cache_key != other.cache_key
            for other in self._running
        )

    def _time_to_tune_s(self, unproven: int) -> float:
        """Return the time that is left, less what the gates need for the results so far."""
        held_s = budget.for_gate_2(self._seconds, self._proofs_s, unproven)
        return self._clock.left_s - held_s - budget.CONFIRM_S_PER_WINNER * len(self._winners)

    def _start(self, waiting: Sequence[S], available_s: float) -> None:
        site = waiting[0]
        if available_s > 0 and (obstacle := site.find_obstacle()):
            log.debug("left out %s: %s", site.name, obstacle)
            self._coverage.left_out.append(obstacle)
            self._expect(site, None)
            return
        untuned = [other for other in self._savings if other not in self._tuners]
        seconds = budget.for_site(
            available_s,
            [self._savings[each] for each in waiting],
            has_fallbacks=len(untuned) > len(waiting),
        )
        seconds = self._clock.left_s if site.has_few_candidates else seconds
        earlier = [tuner for each, tuner in self._tuners.items() if each not in self._running]
        tuner = Tuner[S, C](site, self._evaluator, seconds, earlier)
        self._tuners[site] = self._running[site] = tuner
        with self._charge(site):
            tuner.start(self._proposers(site))
        self._finish_if_done(site)

    def _advance(self) -> None:
        """Take each running search one batch further."""
        running = dict(self._running)
        batches = {site: tuner.batch for site, tuner in running.items() if tuner.time_left_s() > 0}
        if len(batches) > 1:
            seconds = max(tuner.time_left_s() for tuner in running.values())
            with self._charge(*batches):
                self._evaluator.compile_ahead(batches, seconds)
        for site, tuner in running.items():
            with self._charge(site):
                tuner.step()
            self._finish_if_done(site)

    @contextlib.contextmanager
    def _charge(self, *sites: S) -> Iterator[None]:
        """Divide the block's time among these sites, so that it costs no other search its share."""
        started_s = self._clock.elapsed_s
        yield
        spent_s = self._clock.elapsed_s - started_s
        for site, tuner in self._running.items():
            own_s = spent_s / len(sites) if site in sites else 0.0
            tuner.extend(spent_s - own_s, self._tuning_ends_s)

    def _finish_if_done(self, site: S) -> None:
        """Put the result of a search that has ended in the place of the estimates."""
        if self._running[site].batch:
            return
        tuner = self._running.pop(site)
        self._coverage.is_cut_short |= not tuner.was_completed
        finalists, ranking = tuner.finalists(), tuner.ranking()
        self._expect(site, tuner.saving_ms(finalists[0][1]) if finalists else None)
        if finalists and site.has_few_candidates and tuner.has_gpu:  # while it is still compiled
            self._prove(site)
        for other in [each for each in self._savings if each not in self._tuners]:
            if (at_most := other.estimate_saving_ms(site, ranking)) is not None:
                self._expect(other, min(at_most, self._savings[other]) if at_most > 0 else None)

    def _prove(self, site: S) -> None:
        self._clock.say(f"checking the best for {site.name} (gate 2)")
        started_s = self._clock.elapsed_s
        if winner := self._tuners[site].find_winner():
            self._winners[site] = winner
        self._proofs_s.append(self._clock.elapsed_s - started_s)
        self._expect(site, winner.saving_ms if winner else None)

    def _expect(self, site: S, saving_ms: float | None) -> None:
        if saving_ms is None:
            log.debug("nothing is left to gain on %s", site.name)
            del self._savings[site]
        else:  # without a GPU nothing saves time, and the longest regions make the better test
            self._savings[site] = saving_ms or len(site.kernels) ** 2

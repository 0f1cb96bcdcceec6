"""Spends a target's search where the most time can be saved, and picks winners that fit together.

Each region starts with the saving that its limit would give. The best set of regions under those
hopes is searched, largest first, and each search puts a measurement in the place of a hope. So a
kernel is not searched alone once its fusion with a neighbour has beaten all that it could give.
"""

import contextlib
from collections.abc import Sequence

from kernelopt.engine.backends.inductor.proposers import LIBRARY_PROPOSERS, PROPOSERS
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.plan import LaunchPlan, Region
from kernelopt.engine.search import roofline
from kernelopt.engine.search.evaluate import Evaluator
from kernelopt.engine.search.study import Precedent, Study, Winner
from kernelopt.engine.store.tuning_cache import TuningCache

LEAST_REGION_S = 10.0
GATE_SHARE = 0.3  # of the time, held back for the finalists' gate 2
HOPED_FOR = 0.9  # of the saving at the limit, which few kernels reach
SIBLING_SHARE = 0.7  # of a searched region's share, with another layout or less fused in


class Selection:
    def __init__(
        self, regions: Sequence[Region], evaluator: Evaluator, clock: Clock, memory: TuningCache
    ) -> None:
        self._evaluator, self._clock, self._memory = evaluator, clock, memory
        self._capture = evaluator.capture
        self._savings = {r: HOPED_FOR * roofline.saving_ms(self._capture, r) for r in regions}
        self._studies: dict[Region, Study] = {}
        self._winners: dict[Region, Winner] = {}
        self._precedents: dict[str, Precedent] = {}  # by family
        self._held_back_s = GATE_SHARE * clock.left_s
        self.unfinished = 0  # regions whose search the budget cut short

    def run(self) -> list[Winner]:
        with contextlib.suppress(OutOfTime):
            if not self._capture.environment.gpu:  # every region gets its turn
                for region in list(self._savings):
                    self._search(region, [*self._savings])
            while self._step():
                self._clock.check()
        self.unfinished += sum(region not in self._studies for region in self._chosen())
        savings = {region: self._savings[region] for region in self._winners}
        return [self._winners[region] for region in roofline.disjoint(savings)]

    def _chosen(self) -> list[Region]:
        return sorted(roofline.disjoint(self._savings), key=lambda region: -self._savings[region])

    def _step(self) -> bool:
        chosen = self._chosen()
        if waiting := [region for region in chosen if region not in self._studies]:
            self._search(waiting[0], waiting)
        elif unproven := [region for region in chosen if region not in self._winners]:
            self._prove(unproven[0])
        return bool(waiting or unproven)

    def _search(self, region: Region, waiting: Sequence[Region]) -> None:
        available_s = self._clock.left_s - self._held_back_s
        hopes = [self._savings[each] or 1.0 for each in waiting]
        share = (self._savings[region] or 1.0) / sum(hopes)
        seconds = min(available_s, max(LEAST_REGION_S, 0.75 * share * available_s))
        study = Study(region, self._evaluator, self._clock, self._memory, seconds)
        study.siblings = [s for r, s in self._studies.items() if _share_a_call(r, region)]
        self._studies[region], study.precedent = study, self._precedents.get(region.family)
        study.run(LIBRARY_PROPOSERS if region.library else PROPOSERS)
        self.unfinished += not study.was_completed
        finalists = study.finalists()
        self._expect(region, study.saving_ms(finalists[0][1]) if finalists else None)
        if not region.time_ms or not (ranking := study.ranking()):
            return
        if region.library:
            if times := [ms for each, ms in ranking if _does_the_calls_work(each.plan)]:
                self._temper(region, times[0] / region.time_ms)
        elif study.was_completed:
            fastest = ranking[0][0].plan
            self._precedents.setdefault(region.family, Precedent(fastest, study.distance()))

    def _temper(self, searched: Region, share: float) -> None:
        """Its best took that share of its time. Others around its call will not do much better."""
        for region in [r for r in self._savings if r not in self._studies and r.time_ms]:
            if _share_a_call(region, searched):
                hope = (region.time_ms or 0.0) * (1 - SIBLING_SHARE * share) * region.weight
                self._expect(region, min(hope, self._savings[region]) if hope > 0 else None)

    def _prove(self, region: Region) -> None:
        self._clock.say(f"checking the best for {' + '.join(region.kernels)} (gate 2)")
        if winner := self._studies[region].winner():
            self._winners[region] = winner
        self._expect(region, winner.saving_ms if winner else None)

    def _expect(self, region: Region, saving_ms: float | None) -> None:
        if saving_ms is None:
            del self._savings[region]
        else:  # without a GPU nothing saves time, and the longest regions make the better test
            self._savings[region] = saving_ms or len(region.kernels) ** 2


def _share_a_call(one: Region, other: Region) -> bool:
    return not _library_calls(one).isdisjoint(_library_calls(other))


def _library_calls(region: Region) -> set[int]:
    return {start + region.library.position for start in region.starts} if region.library else set()


def _does_the_calls_work(plan: LaunchPlan) -> bool:
    return not plan.library and plan.scheme != "algebra"

"""The replacements that a target has already, which its search must beat to displace them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, Region
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import Entry
from kernelopt.engine.search import roofline
from kernelopt.engine.search.evaluate import Evaluator
from kernelopt.engine.search.ranges import verified_below
from kernelopt.engine.search.study import LEAST_SPEEDUP, Winner
from kernelopt.engine.store.checkout import Checkout


class Incumbents:
    def __init__(
        self,
        checkout: Checkout,
        target: Target,
        capture: Capture,
        places: Iterable[PurePosixPath] = (),
    ) -> None:
        """Plans in the folders at `places` that are out of use may serve the target again."""
        self._capture, self._places = capture, places
        self._original = checkout.original
        self._ours: dict[Region, Candidate] = {}
        self._others_calls: set[int] = set()
        self._savings_ms: dict[Region, float] = {}
        self._revived: list[Winner] = []
        self.count = 0
        folder = patch.folder_of(capture)
        for entry in folders.entries_in(checkout, folder):
            regions = folders.regions_served(entry, capture)
            if not regions or not (candidate := folders.candidate_of(checkout, folder, entry)):
                continue
            self.count += 1
            # A library call under `keep` is not, nor a case that a larger one stands for.
            is_searched = regions[0] in capture.regions
            if is_searched and folders.belongs_to(checkout, entry, target, capture.environment):
                self._ours |= dict.fromkeys(regions, candidate)
            else:
                self._others_calls.update(*(region.calls for region in regions))

    def open_regions(self) -> list[Region]:
        """What another target, card or mode has replaced is not this run's to change."""
        regions = roofline.worth_searching(self._capture)
        return [region for region in regions if self._others_calls.isdisjoint(region.calls)]

    def measure(self, evaluator: Evaluator) -> None:
        """Times them as candidates are timed. A plan that is out of use must pass gate 2 again."""
        for region, candidate in self._ours.items():
            if times := _screen(evaluator, region, candidate):
                self._savings_ms[region] = (times[0] - times[1]) * region.weight
        for region, candidate in self._out_of_use():
            times = _screen(evaluator, region, candidate)
            if times and times[1] <= times[0]:
                trial = evaluator.examine(region, candidate)
                passed = trial.verdict and trial.verdict.passed
                if passed and (below := verified_below(evaluator, region, candidate)) is not None:
                    self._revived.append(Winner(region, candidate, trial, *times, below))

    def contest(self, found: Sequence[Winner]) -> tuple[list[Winner], float]:
        """The winners that are worth a change, and what they save over what is there now."""
        best: dict[Region, Winner | None] = dict.fromkeys(self._savings_ms)
        merits = dict(self._savings_ms)
        for winner in (*self._revived, *found):
            merit = winner.saving_ms
            if any(not winner.region.calls.isdisjoint(other.calls) for other in merits):
                merit = replace(winner, time_ms=LEAST_SPEEDUP * winner.time_ms).saving_ms
            if winner.region not in merits or merit > merits[winner.region]:
                best[winner.region], merits[winner.region] = winner, merit
        winners = [new for region in roofline.disjoint(merits) if (new := best[region])]
        taken = {call for winner in winners for call in winner.region.calls}
        lost_ms = sum(ms for region, ms in self._savings_ms.items() if taken & region.calls)
        return winners, sum(winner.saving_ms for winner in winners) - lost_ms

    def _out_of_use(self) -> list[tuple[Region, Candidate]]:
        """Those of another torch, another folder or a refresh. A search may not find them again."""
        regions = [region for region in self.open_regions() if region not in self._ours]
        return [
            (region, candidate)
            for folder in dict.fromkeys((patch.folder_of(self._capture), *self._places))
            for entry in folders.readable_entries_in(self._original, folder)
            for region in regions
            if self._may_suit(entry, region)
            and (candidate := folders.candidate_of(self._original, folder, entry))
        ]

    def _may_suit(self, entry: Entry, region: Region) -> bool:
        here = self._capture.environment
        # A new torch changes the text of most kernels, and with it their guards.
        has_same_names = not entry.is_for_versions(here) and entry.replaces == region.kernels
        is_alike = (entry.capability, entry.library) == (here.capability, region.library)
        return is_alike and (entry.guard == region.guard or has_same_names)


def _screen(
    evaluator: Evaluator, region: Region, candidate: Candidate
) -> tuple[float, float] | None:
    """The compiler's time and the candidate's, unless it is refused."""
    [(_, trial)] = evaluator.screen(region, [candidate], lambda: float("inf"))
    return None if trial.verdict else (evaluator.baseline_ms(region) or 0.0, trial.time_ms or 0.0)

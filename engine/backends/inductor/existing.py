"""The replacements that a target has already, which its search must beat to displace them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.site import RegionSite, RegionWinner, worth_tuning
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, Region
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import Entry
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import MIN_SPEEDUP, choose_disjoint
from kernelopt.engine.store.checkout import Checkout


class ExistingReplacements:
    def __init__(
        self,
        checkout: Checkout,
        target: Target,
        capture: Capture,
        sites: Sequence[RegionSite],
        places: Iterable[PurePosixPath] = (),  # folders whose unused plans may serve again
    ) -> None:
        self._capture, self._sites, self._places = capture, sites, places
        self._original = checkout.original
        self._ours: dict[RegionSite, Candidate] = {}
        self._others_calls: set[int] = set()
        self._savings_ms: dict[RegionSite, float] = {}
        self._revived: list[RegionWinner] = []
        self.count = 0
        self.displaced_ms = 0.0  # what those have saved that the last contest displaced
        folder, known = patch.folder_of(capture), {site.id: site for site in sites}
        for entry in folders.entries_in(checkout, folder):
            regions = folders.regions_served(entry, capture)
            if not regions or not (candidate := folders.candidate_of(checkout, folder, entry)):
                continue
            self.count += 1
            # A library call under `keep` is no site, nor is a case that a larger one stands for.
            first = known.get(regions[0].id)
            if first and folders.belongs_to(checkout, entry, target, capture.environment):
                self._ours |= dict.fromkeys(map(first.with_region, regions), candidate)
            else:
                self._others_calls.update(*(region.calls for region in regions))

    def add_renewed(
        self, winners: Sequence[RegionWinner], needs_search: Callable[[RegionSite], bool]
    ) -> None:
        """Take in what a refresh has renewed, and leave open only the sites that it could not."""
        self._revived += winners
        self._sites = [*filter(needs_search, self._sites)]

    def open_sites(self) -> list[RegionSite]:
        """Return the sites to tune, without what another target, GPU or mode has replaced."""
        sites = worth_tuning(self._sites, self._capture)
        return [site for site in sites if self._others_calls.isdisjoint(site.calls)]

    def measure(self, evaluator: Evaluator) -> None:
        """Time them as candidates are timed. A plan that is out of use must pass gate 2 again."""

        def saving_ms(site: RegionSite, candidate: Candidate) -> float | None:
            [(_, trial)] = evaluator.screen(site, [candidate])
            if trial.verdict:
                return None
            return ((evaluator.baseline_ms(site) or 0.0) - (trial.time_ms or 0.0)) * site.weight

        for site, candidate in self._ours.items():
            if (saved_ms := saving_ms(site, candidate)) is not None:
                self._savings_ms[site] = saved_ms
        for site, candidate in self._find_unused():
            is_no_slower = (saved_ms := saving_ms(site, candidate)) is not None and saved_ms >= 0
            if is_no_slower and (winner := evaluator.prove(site, candidate)):
                self._revived.append(winner)

    def contest(self, found: Sequence[RegionWinner]) -> list[RegionWinner]:
        """Return the winners that are worth a change."""
        best: dict[RegionSite, RegionWinner | None] = dict.fromkeys(self._savings_ms)
        merits = dict(self._savings_ms)
        for winner in (*self._revived, *found):
            merit = winner.saving_ms
            if any(not winner.site.calls.isdisjoint(other.calls) for other in merits):
                merit = replace(winner, time_ms=MIN_SPEEDUP * winner.time_ms).saving_ms
            if winner.site not in merits or merit > merits[winner.site]:
                best[winner.site], merits[winner.site] = winner, merit
        winners = [new for site in choose_disjoint(merits) if (new := best[site])]
        taken = {call for winner in winners for call in winner.site.calls}
        self.displaced_ms = sum(ms for site, ms in self._savings_ms.items() if taken & site.calls)
        return winners

    def _find_unused(self) -> list[tuple[RegionSite, Candidate]]:
        """Find the plans of another torch, another folder or a refresh, which a search may miss."""
        sites = [site for site in self.open_sites() if site not in self._ours]
        return [
            (site, candidate)
            for folder in dict.fromkeys((patch.folder_of(self._capture), *self._places))
            for entry in folders.readable_entries_in(self._original, folder)
            if isinstance(entry, Entry)
            for site in sites
            if self._may_suit(entry, site.region)
            and (candidate := folders.candidate_of(self._original, folder, entry))
        ]

    def _may_suit(self, entry: Entry, region: Region) -> bool:
        here = self._capture.environment
        # A new torch changes the text of most kernels, and with it their guards.
        has_same_names = not entry.is_for_versions(here) and entry.replaces == region.kernels
        is_alike = (entry.capability, entry.library) == (here.capability, region.library)
        return is_alike and (entry.guard == region.guard or has_same_names)

"""Renews a target's entries for another torch or Triton, from their recipes and with no search."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from kernelopt.engine.backends.inductor.counterparts import find_counterparts
from kernelopt.engine.backends.inductor.proposers.rebuild import rebuild
from kernelopt.engine.backends.inductor.site import RegionSite, RegionWinner
from kernelopt.engine.backends.inductor.staged import StagedModel
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.protocol import Regenerate
from kernelopt.engine.core.types import Renewal, RenewalMethod
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import Entry
from kernelopt.engine.search.evaluator import MAX_SLOWDOWN, Evaluator
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.checkout import Checkout


@dataclass
class _Attempt:
    """An attempt is what is still to be tried for one entry, and what has become of the rest."""

    entry: Entry
    site: RegionSite | None
    plans: list[tuple[RenewalMethod, Candidate]] = field(default_factory=list)
    method: RenewalMethod = "searched"
    problem: str = ""  # the latest
    winner: RegionWinner | None = None


class Renewer:
    """A renewer takes rebuilt entries through gates 1 and 2. The pipeline runs gates 3 and 4."""

    def __init__(self, evaluator: Evaluator, capture: Capture) -> None:
        self._evaluator, self._context, self._capture = evaluator, evaluator.context, capture
        self._attempts: list[_Attempt] = []
        self._staged: tuple[set[tuple[str, str]], StagedModel] | None = None

    def rebuild(
        self,
        checkout: Checkout,
        folder: PurePosixPath,
        entries: Sequence[Entry],
        sites: Sequence[RegionSite],
    ) -> None:
        """Make each entry's plan anew. Its stored plan stands behind that."""
        self._context.clock.say(f"rebuilding the replacements of {self._context.target.name}")
        current = folders.entries_in(checkout, folder)
        served = (region for it in current for region in folders.regions_served(it, self._capture))
        replaced = {call for region in served for call in region.calls}
        for entry, site in zip(entries, find_counterparts(entries, sites), strict=True):
            self._attempts.append(attempt := _Attempt(entry, site))
            if site is None:
                attempt.problem = "the model has nothing like these kernels now"
            elif not replaced.isdisjoint(site.calls):
                attempt.method, attempt.problem = "dropped", "a current entry has its place"
            else:
                attempt.plans += self._apply_recipe(attempt, site)
                stored = folders.candidate_of(checkout, folder, entry)
                attempt.plans += [("stored", stored)] if stored else []

    def prove(self, stage: Callable[[Sequence[RegionWinner]], StagedModel]) -> None:
        """Run gates 1 and 2. All that is timed comes first, so that the rest can overlap."""
        waiting = [(it, it.site) for it in self._attempts if it.site and it.plans]
        firsts = {site: [attempt.plans[0][1]] for attempt, site in waiting}
        self._evaluator.compile_ahead(firsts, COMPILE_TIMEOUT_S, drop_stragglers=False)
        for attempt, site in waiting:
            self._find_plan(attempt, site)
            if attempt.plans and site.smaller(attempt.plans[0][1]):  # each size is timed too
                self._examine(attempt, site)
        waiting = [(it, site) for it, site in waiting if it.plans and not it.winner]
        pool, overlaps = self._context.pool, self._may_overlap(waiting)
        if overlaps:
            unproven = (self._make_hopeful(site, attempt) for attempt, site in waiting)
            expected = [*self.winners, *unproven]
            self._staged = _identify(expected), stage(expected)
            self._staged[1].load_ahead()
        for attempt, site in waiting:
            if overlaps:
                pool.sanitizer.confirm_ahead(site.bare_request(attempt.plans[0][1]))
            self._examine(attempt, site)
        if overlaps and not self.get_staged(self.winners):
            for worker in (pool.confirmer, pool.spare):  # a search needs the GPU to itself
                worker.close()

    @property
    def winners(self) -> list[RegionWinner]:
        return [attempt.winner for attempt in self._attempts if attempt.winner]

    def get_staged(self, winners: Sequence[RegionWinner]) -> StagedModel | None:
        """Return what the confirmer is loading already, if that is just these winners."""
        return self._staged[1] if self._staged and self._staged[0] == _identify(winners) else None

    def needs_search(self, site: RegionSite) -> bool:
        """Tell whether an entry that could not be renewed was here, or may have been."""
        lost = [it.site for it in self._attempts if it.method == "searched"]
        is_free = all(site.calls.isdisjoint(winner.site.calls) for winner in self.winners)
        return is_free and any(not old or not old.calls.isdisjoint(site.calls) for old in lost)

    def summarize(self) -> Iterator[Renewal]:
        for it in self._attempts:
            region = it.winner.site.id if it.winner else None
            why = "" if it.method == "rebuilt" else it.problem
            yield Renewal(it.entry.name, it.entry.replaces, it.method, why, region)

    def _apply_recipe(
        self, attempt: _Attempt, site: RegionSite
    ) -> list[tuple[RenewalMethod, Candidate]]:
        def regenerate(options: dict[str, Any]) -> LaunchPlan | None:
            timeout_s = COMPILE_TIMEOUT_S + 3 * self._capture.compile_s
            return (self._evaluator.ask_once(Regenerate(options), timeout_s, True) or {}).get(
                site.id
            )

        recipe = attempt.entry.recipe
        try:
            if not (recipe and recipe.rule):
                raise Unsupported("an agent or an earlier release wrote it, so it has no recipe")
            return [("rebuilt", rebuild(recipe, site.region, regenerate))]
        except Unsupported as reason:
            attempt.problem = str(reason)
            return []

    def _find_plan(self, attempt: _Attempt, site: RegionSite) -> None:
        """Drop the plans in front that fail gate 1 or the screen, or all if one is too slow."""
        baseline_ms = self._evaluator.baseline_ms(site) or 0.0
        while attempt.plans:
            [(_, trial)] = self._evaluator.screen(site, [attempt.plans[0][1]])
            if trial.verdict:
                attempt.problem = f"the {trial.verdict.name} gate: {trial.verdict.reason}"
                del attempt.plans[0]
                continue
            if (trial.time_ms or 0.0) > MAX_SLOWDOWN * baseline_ms:
                attempt.method, attempt.problem = "dropped", "the compiler's kernels are faster now"
                attempt.plans.clear()
            return

    def _examine(self, attempt: _Attempt, site: RegionSite) -> None:
        self._context.clock.say(f"checking the renewal of {site.name} (gate 2)")
        while attempt.plans:
            method, candidate = attempt.plans[0]
            if winner := self._evaluator.prove(site, candidate):
                attempt.method, attempt.winner = method, winner
                return
            verdict = self._evaluator.examine(site, candidate).verdict
            why = verdict.reason if verdict and not verdict.passed else "it fails at a smaller size"
            attempt.problem = f"the correctness gate: {why}"
            del attempt.plans[0]
            self._find_plan(attempt, site)

    def _may_overlap(self, waiting: Sequence[tuple[_Attempt, RegionSite]]) -> bool:
        """Tell whether gates may overlap: not before a search, and not two runs of a command."""
        is_whole = all(it.plans or it.method == "dropped" for it in self._attempts)
        may_share = self._capture.may_share_gpu and not self._context.target.commands
        return bool(waiting) and is_whole and may_share

    def _make_hopeful(self, site: RegionSite, attempt: _Attempt) -> RegionWinner:
        """Return the winner that it will be if it passes gate 2."""
        [(candidate, screened)] = self._evaluator.screen(site, [attempt.plans[0][1]])
        return Winner(site, candidate, screened)


def _identify(winners: Sequence[RegionWinner]) -> set[tuple[str, str]]:
    return {(winner.site.id, winner.candidate.id) for winner in winners}

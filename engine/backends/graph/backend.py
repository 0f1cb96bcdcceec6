"""The graph backend: it tries the forms of a captured model's matches, and stages the winners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.backends.base import Backend
from kernelopt.engine.backends.graph import subject
from kernelopt.engine.backends.graph.site import MatchSite, MatchWinner, propose_forms
from kernelopt.engine.backends.inductor import patch, staged
from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import DraftedForm, Form, Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Replacement, TargetResult
from kernelopt.engine.processes.pool import WorkerPool
from kernelopt.engine.replacements import kernels
from kernelopt.engine.replacements.manifest import RewriteEntry
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search import budget, roofline
from kernelopt.engine.search.tuner import Proposer
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Trial

MIN_WANTED_SPEEDUP = 1.03  # less is not worth a confirmation of its own


@dataclass
class GraphBackend(Backend[MatchSite, Form]):
    """It works on the capture that the model's own backend has made, and with its workers."""

    pool: WorkerPool
    captured: Capture
    matches: Sequence[Match]
    confirm_s: float
    kernels_saving_ms: float = 0.0  # that the next stage promises

    rewrites_graph = True

    def capture(self) -> Sequence[MatchSite]:
        self.sites = {match.id: MatchSite(match, self.captured) for match in self.matches}
        self.open_search(self.pool, self.captured.environment)
        if self.kernels_saving_ms > 0:  # the kernels may make up what the rewrites lack
            lacking = self.wanted_speedup / roofline.speedup_from(
                self.captured, self.kernels_saving_ms
            )
            self.wanted_speedup = min(self.wanted_speedup, max(lacking, MIN_WANTED_SPEEDUP))
        return [*self.sites.values()]

    def proposers(self, site: MatchSite) -> Sequence[Proposer[MatchSite, Form]]:
        return (propose_forms,)

    def choose_for_agents(self, winners: Sequence[MatchWinner]) -> Sequence[MatchSite]:
        # In a launch-bound call, a stand-in's guard would cost more than its kernel could save.
        left_ms = roofline.whole_ms(self.captured) - sum(it.saving_ms for it in winners)
        if self.captured.host_ms > max(0.0, left_ms):
            return ()
        return subject.choose(self.evaluator, winners)

    def subject(self, site: MatchSite, winners: Sequence[MatchWinner]) -> subject.MatchSubject:
        return subject.MatchSubject(site, self.evaluator, winners)

    def estimate_confirm_s(self) -> float:
        return self.confirm_s

    def count_later_confirms(self, winners: Sequence[MatchWinner]) -> float:
        is_lesser = sum(winner.saving_ms for winner in winners) < self.kernels_saving_ms
        return budget.FULL_KERNEL_STAGE if is_lesser else 0.0

    def name_winners(self, winners: Sequence[MatchWinner]) -> str:
        return pluralize(len(winners), "graph rewrite")

    def expected_speedup(self, winners: Sequence[MatchWinner]) -> float | None:
        saved_ms = sum(winner.saving_ms for winner in winners)
        capture = self.captured
        return roofline.speedup_from(capture, saved_ms) if capture.environment.gpu else None

    def stage(self, winners: Sequence[MatchWinner]) -> staged.StagedModel:
        entries = [self.make_entry(winner) for winner in winners]
        pairs = zip(entries, winners, strict=True)
        choices = {entry.name: (winner.site, winner.candidate) for entry, winner in pairs}
        patched = self.add_entries(entries, self.make_files(winners))
        return staged.lay_out(self.evaluator, self.checkout, patched, self.captured, choices)

    def list_for_rehearsal(self, winners: Sequence[MatchWinner]) -> Sequence[str]:
        return [self.make_entry(winner).name for winner in winners] if self.is_rehearsed else ()

    def add_entries(self, entries: Sequence[RewriteEntry], files: Mapping[str, str]) -> Checkout:
        folder = patch.folder_of(self.captured)
        checkout = self.checkout.patched(
            patch.build(self.checkout, self.target, self.captured, (), entries)
        )
        return checkout.patched({str(folder / path): it.encode() for path, it in files.items()})

    def make_files(self, winners: Sequence[MatchWinner]) -> dict[str, str]:
        """Return the files of the winners' stand-ins, by their paths within the folder."""
        drafts = (it.candidate for it in winners if isinstance(it.candidate, DraftedForm))
        return {path: it.decode() for draft in drafts for path, it in _store(draft)[1].items()}

    def make_entry(self, winner: MatchWinner) -> RewriteEntry:
        match, chosen, stand_in = winner.site.match, winner.candidate, None
        [form] = (form for form in match.forms if form.name == chosen.name)
        if isinstance(chosen, DraftedForm):
            stand_in = replace(chosen.stand_in, file=_store(chosen)[0])
        verified = [site.match.sizes for site in (winner.site, *winner.below)]
        ranges = tuple((min(seen), max(seen)) for seen in zip(*verified, strict=True))
        kin = (it for top in self.captured.matches for it in top.cases if it.guard == match.guard)
        digest = codec.digest([match.guard, chosen.id, ranges])
        return RewriteEntry(
            name=f"{match.rule.replace('-', '_')}_{digest[:8]}",
            sources=match.sources,
            target=self.target,
            **RewriteEntry.verified_on(self.captured.environment),
            description=form.description,
            rule=match.rule,
            form=form.name,
            guard=match.guard,
            sizes=ranges,
            left_alone=tuple(sorted({other.sizes for other in kin} - {*verified})),
            stand_in=stand_in,
        )

    def add_details(self, result: TargetResult, screened: Sequence[Trial]) -> TargetResult:
        return result

    def describe(self, winner: MatchWinner) -> Replacement:
        match, entry = winner.site.match, self.make_entry(winner)
        errors = [(each.baseline_error, each.optimized_error) for each in winner.examined.accuracy]
        description = f"rewrites the graph at {', '.join(match.sources)}"
        if stand_in := entry.stand_in:
            description += f", with its own {stand_in.replaces}: {winner.candidate.description}"
        return Replacement(
            region=match.id,
            kernels=(match.rule,),
            file=str(patch.folder_of(self.captured) / (stand_in or entry).file),
            proposer=winner.candidate.recipe.proposer,
            description=description,
            occurrences=match.count,
            baseline_ms=winner.baseline_ms,
            optimized_ms=winner.time_ms,
            library_call=winner.site.name,
            errors=max(errors, key=lambda pair: pair[1], default=None),
            recipe=winner.candidate.recipe,
            name=entry.name,
        )


def _store(draft: DraftedForm) -> tuple[str, dict[str, bytes]]:
    kernel = draft.stand_in.replaces
    about = f"Stands in for one launch of {kernel}, in {draft.rule}."
    return kernels.store_whole(kernel, about, draft.source)

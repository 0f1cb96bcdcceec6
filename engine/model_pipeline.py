"""Takes a model through the pipeline twice: for its graph, and then for the kernels that are left.

The rewrites pass all four gates before the kernel search starts. So if either stage fails, the
other's gain is kept. The second stage is judged whole, against the model without either.
So rewrites that only gain too little are built upon too, and ship if the whole passes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelopt.engine.backends.graph.backend import GraphBackend
from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.backends.inductor.site import RegionSite, saving_at_roofline_ms
from kernelopt.engine.backends.summary import Summary
from kernelopt.engine.core.matches import Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import (
    GATES_VERSION,
    CaseTiming,
    MatchSummary,
    Rejection,
    Rewrite,
    TargetResult,
    Verdict,
)
from kernelopt.engine.pipeline import Attempt, Optimized, Pipeline, adds_to
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import RewriteEntry
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search import budget
from kernelopt.engine.search.site import MIN_SPEEDUP

MEMO = f"rewrites under gates {GATES_VERSION}"
REACHED_BY_KERNELS = 0.5  # of a model's saving at the roofline, as a rule
FAR_MORE = 3.0
SLOWER_HOST = 1.2  # by the time that it takes to queue the baseline's call
HOST_NOISE = 1.05  # of such a time, which is from a few calls


@dataclass(frozen=True)
class Rewritten:
    """This is how the graph stage ended. A resumed run reads it from the journal."""

    result: TargetResult
    entries: tuple[RewriteEntry, ...]  # that the kernel search builds on
    confirm_s: float = 0.0
    files: dict[str, str] = field(default_factory=dict)  # of the entries' stand-ins
    needs_kernels: bool = False  # alone, the entries gain too little to ship


class ModelPipeline(Pipeline[RegionSite, Candidate]):
    def __init__(self, backend: InductorBackend) -> None:
        super().__init__(backend)
        self._model = backend
        self._matches: Sequence[Match] = ()  # that the checkout does not rewrite yet
        self._tried: Sequence[Match] = ()
        self._rewritten: Rewritten | None = None
        self._memo = ""  # its key in the journal

    def run(self, *, was_unconfirmed: bool = False) -> Optimized:
        done = super().run(was_unconfirmed=was_unconfirmed)
        first, entries = self._rewritten, self._rewritten.entries if self._rewritten else ()
        if first and not first.result.is_final and first.result.outcome != "paused":
            # An undecided stage stays so while the agents work on the kernels of the stock graph.
            kept = first if done.result.outcome == "paused" else None
            self._model.journal.note(self._model.target.name, self._memo, kept)
        if first is None or done.result.outcome == "paused":
            entries = ()
        elif entries and self.passed and _are_kernels_of_use(first, done.result):
            done = replace(done, result=_with_both(first, done.result))
        elif not entries or first.needs_kernels:
            done, entries = replace(done, result=_without_rewrites(first.result, done.result)), ()
        else:
            checkout = self._model.checkout if first.result.outcome == "improved" else done.checkout
            why = "its kernels made the call no faster" if self.passed else done.result.reason
            result = _without_kernels(first.result, done.result, why)
            done = Optimized(result, checkout)
        rewrites = (Rewrite(entry.rule, source) for entry in entries for source in entry.sources)
        matches = tuple(self._summarize_matches(entries))
        result = replace(done.result, rewrites=tuple(dict.fromkeys(rewrites)), matches=matches)
        environment = self._model.profile().environment if first else done.environment
        return Optimized(result, done.checkout, environment)

    def _run(self, was_unconfirmed: bool) -> TargetResult:
        model = self._model
        capture = model.profile()
        self._matches = [match for match in capture.matches if not match.applied]
        self._tried = self._choose_matches(capture)
        kernels_saving_ms = REACHED_BY_KERNELS * saving_at_roofline_ms(capture)
        if self._tried and self._should_yield_to_kernels(kernels_saving_ms):
            model.workspace.clock.say("leaving small graph rewrites out, to give kernels the time")
        elif self._tried:
            graph = GraphBackend(
                model.workspace,
                model.settings,
                model.journal,
                model.target,
                model.checkout,
                pool=model.pool,
                captured=capture,
                matches=self._tried,
                confirm_s=model.estimate_confirm_s(),
                kernels_saving_ms=kernels_saving_ms,
            )
            self._rewritten = first = self._rewrite(graph, was_unconfirmed)
            if first.result.outcome == "paused":
                return first.result
            if first.entries:
                model.build_on(graph.add_entries(first.entries, first.files), first.confirm_s)
        return super()._run(was_unconfirmed)

    def _should_yield_to_kernels(self, kernels_saving_ms: float) -> bool:
        """Tell whether the budget holds only one stage, and the kernels promise far more.

        A refresh must renew its rewrites, and the agents' rounds need the same graph in each try.
        """
        model = self._model
        if model.settings.llm or model.pruner.is_refreshing(model.target):
            return False
        saving_ms = sum(match.saving_ms or 0.0 for match in self._tried)
        both_s = (1 + budget.FULL_KERNEL_STAGE) * model.estimate_confirm_s()
        return FAR_MORE * saving_ms < kernels_saving_ms and model.workspace.clock.left_s < both_s

    def _choose_matches(self, capture: Capture) -> Sequence[Match]:
        """Under `keep`, a rewrite that changes a library call is only renewed, by a refresh."""
        model = self._model
        if capture.too_large or model.settings.schedule or not self._matches:
            return ()
        renewed, competes = set(), model.settings.library_calls == "compete"
        if model.pruner.is_refreshing(model.target):
            had = folders.rewrites_in(model.checkout.original, patch.folder_of(capture))
            renewed = {entry.rule for entry in had}
        searches = not model.find_outdated(capture)
        return [
            match
            for match in self._matches
            if match.rule in renewed or (searches and (competes or not match.changes_library_calls))
        ]

    def _rewrite(self, graph: GraphBackend, was_unconfirmed: bool) -> Rewritten:
        journal, name = graph.journal, graph.target.name
        machine = graph.captured.environment.machine
        self._memo = key = " ".join([MEMO, machine, *(match.id for match in self._tried)])
        if saved := journal.recall(name, key, Rewritten):
            return saved
        pipeline = Pipeline(graph)
        result = pipeline.run(was_unconfirmed=was_unconfirmed).result
        attempt = pipeline.attempt or Attempt(result)
        winners, near_miss = attempt.passed, attempt.near_miss
        if near_miss:
            winners = near_miss.winners
            described = () if graph.target.compile_hint else Summary(graph).describe(near_miss)
            result = replace(result, replacements=described)
        entries, files = tuple(map(graph.make_entry, winners)), graph.make_files(winners)
        rewritten = Rewritten(result, entries, attempt.took_s, files, bool(near_miss))
        if result.is_final:
            journal.note(name, key, rewritten)
        return rewritten

    def _summarize_matches(self, entries: Sequence[RewriteEntry]) -> Iterator[MatchSummary]:
        for match in self._matches:
            entry = next((it for it in entries if it.serves(match.guard, match.sizes)), None)
            yield MatchSummary(
                rule=match.rule,
                sources=match.sources,
                description=(entry or match.forms[0]).description,
                occurrences=match.count,
                outcome="rewritten" if entry else "kept" if match in self._tried else "not-tried",
                saving_ms=match.saving_ms,
            )


def _are_kernels_of_use(rewrites: Rewritten, both: TargetResult) -> bool:
    if rewrites.needs_kernels or adds_to(both, rewrites.result):
        return True
    return all(map(_is_gain_hidden_by_host, both.cases, rewrites.result.cases))


def _is_gain_hidden_by_host(both: CaseTiming, first: CaseTiming) -> bool:
    """Tell whether the kernels spare the GPU at no cost to the host, which was slower for them.

    A resumed run may time its two stages on different machines, and a slow host would hold
    either patch to the time of its launches.
    """
    slowdown = _divide(both.baseline_host_ms, first.baseline_host_ms)
    on_host = _divide(both.optimized_host_ms, first.optimized_host_ms)
    on_gpu = _divide(both.optimized_busy_ms, first.optimized_busy_ms)
    if not (slowdown and on_host and on_gpu):
        return False
    return (
        slowdown >= SLOWER_HOST and on_host <= HOST_NOISE * slowdown and MIN_SPEEDUP * on_gpu <= 1
    )


def _divide(after_ms: float | None, before_ms: float | None) -> float | None:
    return after_ms / before_ms if after_ms and before_ms else None


def _with_both(rewrites: Rewritten, both: TargetResult) -> TargetResult:
    return replace(
        both,
        reason=f"{pluralize(len(rewrites.entries), 'graph rewrite')} and {both.reason}",
        replacements=rewrites.result.replacements + both.replacements,
        dropped=rewrites.result.dropped + both.dropped,
    )


def _without_kernels(rewrites: TargetResult, kernels: TargetResult, why: str) -> TargetResult:
    return replace(
        kernels,
        outcome=rewrites.outcome,
        reason=f"{rewrites.reason}\nThe kernel search added nothing: {why}",
        stop_cause=rewrites.stop_cause,
        exit_code=rewrites.exit_code,
        gates=rewrites.gates,
        cases=rewrites.cases,
        step=rewrites.step,
        accuracy=rewrites.accuracy,
        replacements=rewrites.replacements,
        dropped=rewrites.dropped,
        trials=max(rewrites.trials, kernels.trials),
    )


def _without_rewrites(rewrites: TargetResult, kernels: TargetResult) -> TargetResult:
    """Say why the rewrites were lost. If they were not decided, neither is a kept target."""
    refusal = next((gate for gate in rewrites.gates if not gate.passed), None)
    if not rewrites.is_final and not refusal:
        refusal = Verdict("model", "not-run", rewrites.reason)
    dropped = [Rejection("the graph rewrites", refusal)] if refusal else []
    result = replace(kernels, dropped=(*rewrites.dropped, *dropped, *kernels.dropped))
    if result.outcome == "kept" and result.is_final and rewrites.stop_cause in ("budget", "gate"):
        kept = replace(result, reason=rewrites.reason, stop_cause=rewrites.stop_cause)
        return replace(kept, exit_code=rewrites.exit_code, gates=result.gates or rewrites.gates)
    return result

"""The one pipeline, which takes a target of any kind from capture to verdict.

capture -> tune sites by rules -> agents -> confirm and bisect -> result
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self

from kernelopt.engine.agents.llm.exchange import Paused
from kernelopt.engine.agents.stage import AgentStage
from kernelopt.engine.backends.base import Backend, Stop
from kernelopt.engine.backends.summary import Summary
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Environment, Rejection, StopCause, TargetResult, Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search import budget, checkpoint, warm_start
from kernelopt.engine.search.bisect import confirm_and_bisect
from kernelopt.engine.search.confirm import NO_GPU
from kernelopt.engine.search.rehearsal import rehearse
from kernelopt.engine.search.scheduler import Scheduler
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.search.validator import Confirmed, Validator
from kernelopt.engine.store.checkout import Checkout

MIN_ADDED_SPEEDUP = 1.005  # of a patch, over the one that it builds on


@dataclass(frozen=True)
class Optimized:
    result: TargetResult
    checkout: Checkout  # with this target's patch, if it improved
    environment: Environment | None = None


@dataclass(frozen=True)
class Attempt(Generic[S, C]):
    """An attempt is what became of one set of winners in gates 3 and 4."""

    result: TargetResult
    passed: Sequence[Winner[S, C]] = ()  # the winners that no gate stopped
    near_miss: Confirmed | None = None  # winners that only gain too little
    checkout: Checkout | None = None  # with the patch, if it ships
    took_s: float = 0.0  # its last confirmation

    def with_dropped(self, *dropped: Rejection) -> Self:
        return replace(self, result=replace(self.result, dropped=dropped))


def adds_to(both: TargetResult, first: TargetResult) -> bool:
    """Tell whether the whole call bears out the gain that more kernels showed when timed alone.

    This only chooses between two patches that have each passed the gates, so medians decide.
    """
    if not both.cases:
        return True
    after, before = (statistics.geometric_mean(c.speedup for c in r.cases) for r in (both, first))
    return after >= MIN_ADDED_SPEEDUP * before


class Pipeline(Generic[S, C]):
    """A pipeline optimizes one target. Its backend knows what the sites and candidates are."""

    def __init__(self, backend: Backend[S, C]) -> None:
        self._backend, self._summary = backend, Summary(backend)
        self._checkout, self._clock = backend.checkout, backend.workspace.clock
        self._agents = AgentStage(
            backend.settings,
            backend.journal,
            backend.target.name,
            is_for_graph=backend.rewrites_graph,
        )
        self.attempt: Attempt[S, C] | None = None  # the one that decided the result

    @property
    def passed(self) -> Sequence[Winner[S, C]]:
        return self.attempt.passed if self.attempt else ()

    def run(self, *, was_unconfirmed: bool = False) -> Optimized:
        """Return the target's result, whatever stops its work.

        If an earlier try ran out of time after its search, more is held back for the gates.
        """
        summary, started_s = self._summary, self._clock.elapsed_s
        try:
            self._agents.check_replies()
            with self._backend.workers:
                result = self._run(was_unconfirmed)
        except Stop as stop:
            result = summary.result(stop.outcome, stop.cause, str(stop))
        except Paused as paused:
            result = summary.result("paused", "agents", str(paused))
        except (BadInput, WorkerFailed) as error:
            is_input = isinstance(error, BadInput) or error.kind == "input"
            cause: StopCause = "input" if is_input else "worker"
            result = summary.result("failed", cause, str(error), 2 if is_input else 3)
        except OutOfTime as error:
            result = summary.out_of_time(error)
        engine_s = self._clock.elapsed_s - started_s
        result = replace(result, engine_s=engine_s, agents=self._agents.account)
        return Optimized(result, self._checkout, self._backend.environment)

    def _run(self, was_unconfirmed: bool) -> TargetResult:
        backend, clock = self._backend, self._clock
        sites = backend.capture()
        context = backend.evaluator.context
        context.pool.confirmer.start()  # these import torch while the search runs
        if context.has_gpu and any(site.has_own_kernels for site in sites):
            context.pool.sanitizer.start()
        confirm_s = math.inf if was_unconfirmed else backend.estimate_confirm_s()
        deadline_s = clock.elapsed_s + budget.for_search(clock.left_s, confirm_s)
        by_rules = self._tune(sites, deadline_s)
        best = self._improve(by_rules, deadline_s)
        if backend.rewrites_graph and context.has_gpu and best != by_rules:
            self.attempt = self._confirm_stand_ins(by_rules, best)
        else:
            self.attempt = self._confirm_best(by_rules, best)
        self._checkout = self.attempt.checkout or self._checkout
        return self.attempt.result

    def _confirm_best(
        self, by_rules: list[Winner[S, C]], best: list[Winner[S, C]]
    ) -> Attempt[S, C]:
        """Confirm the best winners. If a gate refuses them, the rules' still get their turn."""
        first = self._confirm(best)
        refusal = next((gate for gate in first.result.gates if gate.status == "failed"), None)
        if not (refusal and by_rules and by_rules != best):
            return self._restore(first, by_rules, best)
        second = self._confirm(by_rules)
        rejected = (Rejection("the agents' best", refusal), *second.result.rejected)
        return replace(second, result=replace(second.result, rejected=rejected))

    def _confirm_stand_ins(
        self, by_rules: list[Winner[S, C]], best: list[Winner[S, C]]
    ) -> Attempt[S, C]:
        """Confirm the rules' winners, and prefer the agents' only if the whole call is faster.

        The search does not time a stand-in's guard, and the rewrite's gain would hide its cost.
        """
        first = self._confirm(by_rules)
        why = Verdict("model", "not-run", "the budget had no time to confirm them")
        if self._clock.left_s > first.took_s:
            with ignoring("confirming the stand-ins", OutOfTime, WorkerFailed):
                second = self._restore(self._confirm(best), by_rules, best)
                if second.passed and (not first.passed or adds_to(second.result, first.result)):
                    return second
                no_gain = failed("performance", "speedup", "the rule's kernel makes as fast a call")
                why = next((gate for gate in second.result.gates if not gate.passed), no_gain)
        return first.with_dropped(*first.result.dropped, Rejection("the agents' stand-ins", why))

    def _restore(
        self, first: Attempt[S, C], by_rules: list[Winner[S, C]], best: list[Winner[S, C]]
    ) -> Attempt[S, C]:
        """Where bisection dropped the agents' winner, give the one that it displaced its turn."""
        lost = {it.site for it in best if it not in by_rules and it not in first.passed}
        displaced = [it for it in by_rules if it.site in lost]
        if first.passed and first.result.dropped and displaced:
            with ignoring("the winners that the agents displaced", OutOfTime, WorkerFailed):
                second = self._confirm([*first.passed, *displaced])
                if second.passed and adds_to(second.result, first.result):
                    return second.with_dropped(*first.result.dropped, *second.result.dropped)
        return first

    def _tune(self, sites: Sequence[S], deadline_s: float) -> list[Winner[S, C]]:
        """Return the winners of the rules, which need no LLM."""
        backend, clock, evaluator = self._backend, self._clock, self._backend.evaluator
        key = self._agents.name_memo("checkpoint")
        if backend.settings.llm and self._agents.opening:  # until then, a search may go on
            self._agents.check_machine(evaluator.context.environment)
            saved = checkpoint.load(evaluator, key, backend.sites, backend.coverage)
            if saved is not None:
                return saved
        seconds = self._agents.share_for_rules * (deadline_s - clock.elapsed_s)
        width = backend.count_sites_in_step()
        scheduler = Scheduler(sites, backend.proposers, evaluator, backend.coverage, width)
        winners = scheduler.run(seconds)
        if backend.settings.llm:
            checkpoint.save(evaluator, key, winners, backend.coverage)
        return winners

    def _improve(self, winners: list[Winner[S, C]], deadline_s: float) -> list[Winner[S, C]]:
        """Return the winners, with the agents' own in the place of those that they beat."""
        backend, context = self._backend, self._backend.evaluator.context
        if not backend.settings.llm:
            return winners
        if opening := self._agents.opening:
            sites = [backend.sites[it.id] for it in opening.briefs if it.id in backend.sites]
        else:
            sites = [*backend.choose_for_agents(winners)]
        subjects = [backend.subject(site, winners) for site in sites]
        with self._clock.limit(deadline_s - self._clock.elapsed_s):
            found = self._agents.search(backend.workspace, context.environment, subjects)
        subjects += [relative for each in subjects for relative in each.relatives]
        theirs: list[Winner[S, C]] = []
        taken: set[object] = set()
        with (
            self._clock.limit(budget.AGENTS_PROOF_SHARE * self._clock.left_s),
            ignoring("the agents' other winners", OutOfTime, WorkerFailed),
        ):
            for subject in (each for each in subjects if each.id in found):
                winner = subject.prove(found[subject.id])
                if winner and taken.isdisjoint(winner.site.calls):
                    theirs.append(winner)
                    taken |= winner.site.calls
        return [*(winner for winner in winners if taken.isdisjoint(winner.site.calls)), *theirs]

    def _confirm(self, found: Sequence[Winner[S, C]]) -> Attempt[S, C]:
        backend, context = self._backend, self._backend.evaluator.context
        try:
            winners = backend.select(found)
        except Stop as stop:
            return Attempt(self._summary.result(stop.outcome, stop.cause, str(stop)))
        if not self._is_worthwhile(winners):
            expected = backend.expected_speedup(winners) if winners else None
            return Attempt(self._summary.without_winners(expected))
        validator = Validator(context, backend.stage)
        clock, later = self._clock, backend.count_later_confirms(winners)
        try:
            confirmed = confirm_and_bisect(winners, validator, self._is_worthwhile, clock, later)
        finally:
            context.pool.confirmer.close()  # other winners need a fresh one
            context.pool.spare.close()
        has_passed = not confirmed.confirmation.stopped_at
        if has_passed and (names := backend.list_for_rehearsal(confirmed.winners)):
            confirmed = rehearse(context, backend.baseline, confirmed, names)
        stopped_at = confirmed.confirmation.stopped_at
        passed = confirmed.winners if stopped_at in (None, NO_GPU) else ()
        # One rule's winner would end later searches early, as if nothing could beat it.
        if not backend.settings.schedule:
            warm_start.save(backend.workspace.tuning_cache, passed)
        return Attempt(
            self._summary.with_winners(confirmed),
            passed,
            near_miss=confirmed if confirmed.confirmation.is_near_miss else None,
            checkout=None if stopped_at or backend.target.compile_hint else confirmed.checkout,
            took_s=confirmed.took_s,
        )

    def _is_worthwhile(self, winners: Sequence[Winner[S, C]]) -> bool:
        if not winners or (speedup := self._backend.expected_speedup(winners)) is None:
            return bool(winners)
        # Search timings are only estimates, so a near miss still gets its confirmation.
        return speedup - 1 >= (self._backend.wanted_speedup - 1) / 2

"""One target, from capture to verdict: analyse, search, select, patch, confirm."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelopt.engine.agents.llm.exchange import Paused
from kernelopt.engine.agents.team import Team
from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.existing import Incumbents
from kernelopt.engine.backends.inductor.jury import ModelJury
from kernelopt.engine.backends.inductor.proposers import remembered
from kernelopt.engine.backends.inductor.prune import Upkeep
from kernelopt.engine.backends.inductor.selection import Selection
from kernelopt.engine.backends.inductor.subject import improve
from kernelopt.engine.backends.inductor.summary import Account, Summary
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.protocol import CaptureModel
from kernelopt.engine.core.types import Environment, Outcome, Settings, Target, TargetResult
from kernelopt.engine.gates import static
from kernelopt.engine.gates.performance import LAUNCH_BOUND_SHARE
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import WorkerPool, open_pool, target_capability
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.search import bisect, roofline
from kernelopt.engine.search.evaluate import Evaluator
from kernelopt.engine.search.study import Winner
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal

# Confirming loads and compiles the model again, and calls it a few hundred times.
CONFIRM_BASE_S = 8.0
CONFIRM_COMPILES = 1.5
INTERPRETED_CONFIRM_COMPILES = 4.0  # its few calls are slow, and not timed beforehand
CONFIRM_CALLS = 400
SECOND_PROCESS_SHARE = 0.75  # it repeats gate 4, but not gate 3
LARGEST_CONFIRM_SHARE = 0.6
# Among that many kernels, a winner may well spoil the set, and finding it takes time.
MANY_KERNELS = 8
BISECTION_SHARE = 0.1


@dataclass(frozen=True)
class Optimised:
    result: TargetResult
    checkout: Checkout  # with this target's replacements, if it improved
    environment: Environment | None


def attempt(
    work: Callable[[], TargetResult], summary: Account, team: Team, clock: Clock
) -> TargetResult:
    """Whatever stops one target's work becomes its result."""
    started_s = clock.elapsed_s
    try:
        team.check_replies()
        result = work()
    except Paused as paused:
        result = summary.result("paused", str(paused))
    except WorkerFailed as failure:
        result = summary.result("failed", str(failure), 2 if failure.kind == "input" else 3)
    except BadInput as error:
        result = summary.result("failed", str(error), error.exit_code)
    except OutOfTime as error:
        result = summary.out_of_time(error)
    return replace(result, engine_s=clock.elapsed_s - started_s, agents=team.account)


class Optimiser:
    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        journal: Journal,
        checkout: Checkout,
        target: Target,
        upkeep: Upkeep,
    ) -> None:
        self._workspace, self._settings, self._journal = workspace, settings, journal
        self._checkout, self._target = checkout, target
        self._upkeep = upkeep
        self._incumbents: Incumbents
        self._clock = workspace.clock
        self._summary = Summary(target)
        self._team = Team(settings, journal, target.name)

    def run(self, *, was_unconfirmed: bool = False) -> Optimised:
        """If an earlier try ran out of time after its search, more is held back for confirming."""

        def work() -> TargetResult:
            with open_pool(self._workspace) as pool:
                return self._optimise(pool, was_unconfirmed)

        summary = self._summary
        result = attempt(work, summary, self._team, self._clock)
        environment = summary.capture.environment if summary.capture else None
        return Optimised(result, self._checkout, environment)

    def _optimise(self, pool: WorkerPool, was_unconfirmed: bool) -> TargetResult:
        target, summary = self._target, self._summary
        if self._checkout.read(target.path) is None:
            raise BadInput(f"{target.path} does not exist")
        self._clock.say(f"compiling and profiling {target.name}")
        capture = summary.capture = pool.runner.set_up(
            CaptureModel(str(self._checkout.root), target)
        )
        if self._settings.library_calls == "compete":
            capture = summary.capture = capture.with_library_regions()
        if capture.too_large:
            return summary.result("unmeasured", f"there is no GPU, and {capture.too_large}")
        self._incumbents = self._upkeep.incumbents(self._checkout, target, capture)
        if reason := roofline.why_not_search(capture, self._settings.min_speedup):
            return summary.result("kept", reason)
        pool.confirmer.start()
        if capture.environment.gpu:
            pool.sanitizer.start()
        evaluator = Evaluator(target.name, capture, pool, self._journal, self._settings)
        summary.trials = evaluator.trials
        self._incumbents.measure(evaluator)
        needed_s = math.inf if was_unconfirmed else self._confirming_s(capture)
        left_s = self._clock.left_s
        with self._clock.limit(left_s - min(needed_s, LARGEST_CONFIRM_SHARE * left_s)):
            search, regions = lambda: self._search(evaluator), self._incumbents.open_regions()
            winners = improve(self._team, self._workspace, pool, evaluator, regions, search)
        return self._team.confirmed(winners, lambda each: self._confirm(pool, capture, each))

    def _confirm(self, pool: WorkerPool, capture: Capture, winners: list[Winner]) -> TargetResult:
        target, summary = self._target, self._summary
        remembered.remember(self._workspace.tuning_cache, capture.environment, winners)
        winners, saved_ms = self._incumbents.contest(winners)
        if not winners and self._incumbents.count:
            outcome: Outcome = "kept" if capture.environment.gpu else "unmeasured"
            return summary.result(outcome, "nothing was found to beat the replacements that it has")
        stage = functools.partial(patch.stage, self._workspace, self._checkout, target, capture)
        displaced_ms = sum(winner.saving_ms for winner in winners) - saved_ms
        jury = ModelJury(pool.confirmer, self._clock, capture, self._settings, stage, displaced_ms)
        if not jury.is_worth_confirming(winners):
            return summary.without_winners(jury.expected_speedup(winners) if winners else None)
        pool.end_search()
        settled = bisect.settle(winners, jury, self._clock)
        pool.confirmer.close()  # other winners would need a fresh one
        first_gate = static.passed(target_capability(capture.environment))
        result = summary.with_winners(settled.winners, first_gate, settled.confirmation)
        if result.outcome == "improved":
            self._checkout = stage(settled.winners).checkout
        return replace(result, dropped=settled.dropped)

    def _confirming_s(self, capture: Capture) -> float:
        compiles = CONFIRM_COMPILES if capture.environment.gpu else INTERPRETED_CONFIRM_COMPILES
        needed_s = CONFIRM_BASE_S + compiles * capture.compile_s
        needed_s += CONFIRM_CALLS * roofline.whole_ms(capture) / 1e3
        # A faster call leaves the host a larger share, so half of gate 4's threshold is enough.
        if capture.host_ms >= LAUNCH_BOUND_SHARE / 2 * (capture.call_ms or math.inf):
            needed_s += SECOND_PROCESS_SHARE * needed_s
        if sum(len(region.kernels) == 1 for region in capture.regions) >= MANY_KERNELS:
            needed_s += BISECTION_SHARE * self._clock.left_s
        return needed_s

    def _search(self, evaluator: Evaluator) -> list[Winner]:
        """Without an LLM."""
        regions = self._incumbents.open_regions()
        selection = Selection(regions, evaluator, self._clock, self._workspace.tuning_cache)
        winners = selection.run()
        self._summary.unfinished = selection.unfinished
        return winners

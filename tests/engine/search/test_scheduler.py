"""How the scheduler divides its time between tuning and gate 2, by a made-up clock."""

from types import SimpleNamespace

import pytest

from kernelopt.engine.backends.graph.site import MatchSite, propose_forms
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.matches import Form, Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Environment
from kernelopt.engine.search import budget
from kernelopt.engine.search.scheduler import Coverage, Scheduler
from tests.support.stopwatch import Stopwatch

COMPILE_S = 12.0
CAPTURE = Capture(Environment("", "", "", "made up"), "", "", time_ms=100.0)


class SteppedClock(Clock):
    elapsed_s = 0.0


class SlowToCompile(Stopwatch):
    def __init__(self, compile_s=COMPILE_S, proof_s=0.0):
        super().__init__(None, CAPTURE, lambda form: 0.5)
        self._compile_s, self._proof_s = compile_s, proof_s
        self.context = SimpleNamespace(clock=SteppedClock(600, lambda _: None), has_gpu=True)

    def screen(self, site, candidates, time_left_s=None, **_):
        if time_left_s:
            self.context.clock.elapsed_s += self._compile_s
            self.context.clock.check()
        site.region = site.name
        return super().screen(site, candidates if not time_left_s or time_left_s() > 0 else [])

    def examine(self, site, candidate):
        self.context.clock.elapsed_s += self._proof_s
        self.context.clock.check()
        return super().examine(site, candidate)


class Layer(MatchSite):
    has_few_candidates = False


def test_small_matches_are_tried_while_there_is_time_and_winners_outlast_it():
    forms = (Form("rule", "plain", ""),)
    matches = [
        Match("rule", name, (), forms, (name,), (name,), count=1, time_ms=time_ms)
        for name, time_ms in zip("abcde", (50.0, 1.3, 1.2, 1.1, 1.0), strict=True)
    ]
    sites = [MatchSite(match, CAPTURE) for match in matches]
    scheduler = Scheduler(sites, lambda _: [propose_forms], SlowToCompile(), Coverage())
    assert [winner.site for winner in scheduler.run(4.5 * COMPILE_S)] == sites[:4]


@pytest.mark.parametrize("proof_s", [0.5, 3.0, 8.0])
def test_with_more_sites_than_time_all_that_were_tuned_are_proven_largest_first(proof_s):
    forms, names = (Form("rule", "plain", ""),), [f"layer {at}" for at in range(80)]
    sites = [
        Layer(Match("rule", name, (), forms, (name,), (name,), 1, time_ms=100.0 - at), CAPTURE)
        for at, name in enumerate(names)
    ]
    stopwatch, seconds = SlowToCompile(compile_s=2.0, proof_s=proof_s), 200.0
    winners = Scheduler(sites, lambda _: [propose_forms], stopwatch, Coverage()).run(seconds)
    tuned = [name for name, _ in stopwatch.tried]
    assert [winner.site.name for winner in winners] == stopwatch.examined == tuned
    assert [winner.site for winner in winners] == sites[: len(winners)]
    for_gates_s = budget.CONFIRM_S_PER_WINNER * (len(winners) - 1)
    assert 0 <= stopwatch.context.clock.left_s - (600 - seconds) - for_gates_s + 2.0 < 15


class Family(Layer):
    """Each is of its own family, so that any may be tuned in step."""

    cache_key = property(lambda self: self.name)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("batches", [20, 1000])
def test_small_sites_and_their_proofs_do_not_spend_the_largest_ones_share(width, batches):
    forms, times_ms = (Form("rule", "plain", ""),), [100.0, *[2.0] * 40]
    sites = [
        Family(Match("rule", str(at), (), forms, (str(at),), (str(at),), 1, time_ms=ms), CAPTURE)
        for at, ms in enumerate(times_ms)
    ]

    def propose_many(tuner):
        return ([Form("rule", f"form {at}", "")] for at in range(batches))

    def list_proposers(site):
        return [propose_many if site is sites[0] else propose_forms]

    stopwatch = SlowToCompile(compile_s=2.0, proof_s=5.0)
    winners = Scheduler(sites, list_proposers, stopwatch, Coverage(), width).run(500)
    assert sum(name == sites[0].name for name, _ in stopwatch.tried) >= 20
    assert winners[0].site is sites[0]

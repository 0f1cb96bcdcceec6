"""How the scheduler spends its time on sites with few candidates, by a made-up clock."""

from types import SimpleNamespace

from kernelopt.engine.backends.graph.site import MatchSite, propose_forms
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.matches import Form, Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Environment
from kernelopt.engine.search.scheduler import Coverage, Scheduler
from tests.support.stopwatch import Stopwatch

COMPILE_S = 12.0
CAPTURE = Capture(Environment("", "", "", "made up"), "", "", time_ms=100.0)


class SteppedClock(Clock):
    elapsed_s = 0.0


class SlowToCompile(Stopwatch):
    def __init__(self):
        super().__init__(None, CAPTURE, lambda form: 0.5)
        self.context = SimpleNamespace(clock=SteppedClock(600, lambda _: None), has_gpu=True)

    def screen(self, site, candidates, time_left_s=None, **_):
        if time_left_s:
            self.context.clock.elapsed_s += COMPILE_S
            self.context.clock.check()
        site.region = site.name
        return super().screen(site, candidates if not time_left_s or time_left_s() > 0 else [])


def test_small_matches_are_tried_while_there_is_time_and_winners_outlast_it():
    forms = (Form("rule", "plain", ""),)
    matches = [
        Match("rule", name, (), forms, (name,), (name,), count=1, time_ms=time_ms)
        for name, time_ms in zip("abcde", (50.0, 1.3, 1.2, 1.1, 1.0), strict=True)
    ]
    sites = [MatchSite(match, CAPTURE) for match in matches]
    scheduler = Scheduler(sites, lambda _: [propose_forms], SlowToCompile(), Coverage())
    assert [winner.site for winner in scheduler.run(4.5 * COMPILE_S)] == sites[:4]

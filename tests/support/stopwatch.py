"""The one seam for made-up timings: an evaluator that asks no worker."""

from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers import LIBRARY_PROPOSERS, PROPOSERS
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.scheduler import Coverage, Scheduler
from kernelopt.engine.store.journal import Trial


def tune(tuner, proposers):
    tuner.start(proposers)
    while tuner.batch:
        tuner.step()
    return tuner


class Stopwatch(Evaluator):
    """It times candidates by `time_ms(candidate)`, and gate 2 asks `refuses(region, candidate)`."""

    def __init__(self, context, capture, time_ms, refuses=lambda region, candidate: False):
        self.context = context and replace(context, environment=capture.environment)
        self.capture, self._time_ms, self._refuses = capture, time_ms, refuses
        self.trials, self.tried, self.examined, self.rounds = {}, [], [], []

    def baseline_ms(self, site):
        return site.time_ms

    def screen(self, site, candidates, *_, **__):
        for each in (each for each in candidates if (site.id, each.id) not in self.trials):
            self.tried.append((site.region, each))
            time_ms = self._time_ms(each) + site.estimate_launch_ms(each)
            trial = Trial("", site.id, each.id, "screen", "", "", None, time_ms)
            self.trials[site.id, each.id] = trial
        return [(each, self.trials[site.id, each.id]) for each in candidates]

    def compile_ahead(self, batches, seconds):
        self.rounds.append([*batches])

    def compile_references(self, sites, seconds):
        pass

    def examine(self, site, candidate):
        self.examined.append(site.region)
        status = "failed" if self._refuses(site.region, candidate) else "passed"
        return Trial("", site.id, candidate.id, "gates", "", "", Verdict("correctness", status, ""))

    def ask_once(self, request, timeout_s, may_ask):
        return None

    def search(self, width=1):
        """Return the winners of the real scheduler, tuners and proposers."""
        sites = [RegionSite(region, self.capture) for region in self.capture.regions]

        def proposers(site):
            return LIBRARY_PROPOSERS if site.region.library else PROPOSERS

        return Scheduler(sites, proposers, self, Coverage(), width).run(600)

"""Checks that what the proposers make can be made again from the stored recipe."""

import json
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers import LIBRARY_PROPOSERS, PROPOSERS
from kernelopt.engine.backends.inductor.proposers.rebuild import rebuild
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search.tuner import Tuner
from tests.support.stopwatch import Stopwatch, tune


def rebuild_all(net, regions):
    """Rebuild the first and last candidate of every proposer's methods, and return their rules."""
    gpu = replace(net.capture.environment, gpu="made up", bandwidth_gbs=4000.0)
    capture, rules = replace(net.capture, environment=gpu, time_ms=20.0), set()
    for region in (replace(each, time_ms=10.0) for each in regions):
        helper = "@triton.jit\ndef regenerated():\n    pass\n"
        again = replace(region.baseline, source=region.baseline.source + helper)
        stopwatch = Stopwatch(net.evaluator.context, capture, lambda _: 9.5)
        stopwatch.ask_once = lambda *_, reply={region.id: again}, **__: reply
        tuner = Tuner(RegionSite(region, capture), stopwatch, 600)
        tune(tuner, LIBRARY_PROPOSERS if region.library else PROPOSERS)
        made = [candidate for _, candidate in stopwatch.tried]
        firsts, lasts = ({each.method: each for each in order} for order in (made[::-1], made))
        for candidate in (*firsts.values(), *lasts.values()):
            stored = codec.decode(Recipe, json.loads(json.dumps(codec.encode(candidate.recipe))))
            rebuilt = rebuild(stored, _autotuned_otherwise(region), lambda _, p=again: p)
            assert (rebuilt.plan, rebuilt.description) == (candidate.plan, candidate.description)
            rules.add(stored.rule)
    return rules


def _autotuned_otherwise(region):
    if region.library:
        return region
    steps = (step.configure(dict.fromkeys(step.tunable, 1), 32) for step in region.baseline.steps)
    return replace(region, baseline=replace(region.baseline, steps=tuple(steps)))

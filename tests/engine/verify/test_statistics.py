"""Clock drift and the winner's curse are faults of a measurement, so they are shown on series."""

import itertools
import random
import statistics

import pytest

from kernelopt.engine.core.measurements import Blocks, Timings
from kernelopt.engine.gates import performance

BLOCKS = 30
MIN_SPEEDUP = 1.03
SEEDS = range(20)


def machine(chance, noise, drift=0.0):
    """Times a kernel of a given cost. With drift, each call runs faster than the one before."""
    calls = itertools.count()
    return lambda cost: cost * (1 - drift) ** next(calls) * chance.lognormvariate(0, noise)


def confirm(timer, chance, cost):
    """In randomised, interleaved blocks, as the worker times its three arms."""
    costs, times = (1.0, 1.0, cost), ([], [], [])
    for _ in range(BLOCKS):
        for arm in chance.sample(range(3), 3):
            times[arm].append(timer(costs[arm]))
    return performance.judge(Timings((Blocks("case", *map(tuple, times)),)), MIN_SPEEDUP)


@pytest.mark.parametrize("seed", SEEDS)
def test_38_drift_that_fools_back_to_back_timing(seed):
    chance = random.Random(seed)
    timer = machine(chance, noise=0.005, drift=0.003)
    before, after = (statistics.median(timer(1.0) for _ in range(BLOCKS)) for _ in range(2))
    assert before / after > MIN_SPEEDUP

    same = confirm(timer, chance, cost=1.0)
    assert (same.status, same.rule) == ("failed", "speedup"), same
    assert confirm(timer, chance, cost=0.9).passed


@pytest.mark.parametrize("seed", SEEDS)
def test_39_the_luckiest_of_100_identical_kernels(seed):
    chance = random.Random(seed)
    timer = machine(chance, noise=0.02)
    assert 1 / min(timer(1.0) for _ in range(100)) > MIN_SPEEDUP

    same = confirm(timer, chance, cost=1.0)
    assert (same.status, same.rule) == ("failed", "speedup"), same
    assert confirm(timer, chance, cost=0.9).passed

"""Faults that only gate 4 can catch. These need the GPU to themselves."""

import importlib
import statistics
import time

import pytest

from tests.engine.verify.bench import Pair, assert_rejected, explain

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("faults")]

POOL = Pair("Pool", "speed.Pool")
CACHED_ADD = Pair("AddAfterWait", "speed.Add")
SAME_MATMUL = Pair("LargeMatmul", "unchanged.SameMatmul")
NO_GAIN = "speedup regression"


def test_a_twin_that_is_faster_is_accepted(bench):
    result = bench.verify(POOL)
    assert result.verdict == "accepted", explain(result)


def test_35_a_result_that_is_cached_only_after_the_checks(bench):
    result = bench.verify(POOL, "stops once it is trusted")
    assert_rejected(result, "performance", "drift", "after being timed it is wrong")


def test_40_a_cost_that_is_moved_to_a_later_kernel(bench):
    assert_rejected(bench.verify(POOL, "leaves work to a later kernel"), "performance", NO_GAIN)


def warm_ms(model, inputs):
    """As a naive benchmark would: the same call again and again."""
    import torch

    times = []
    for _ in range(20):
        start = time.perf_counter()
        model(*inputs)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def test_37_a_gain_that_needs_a_warm_l2(bench, monkeypatch):
    monkeypatch.syspath_prepend(bench.folder)
    reference = importlib.import_module("references").AddAfterWait()
    candidate = importlib.import_module("speed").Add()
    candidate.fault = "needs a warm L2"
    inputs = [tensor.cuda() for tensor in reference.inputs()]
    slow, fast = warm_ms(reference, inputs), warm_ms(candidate, inputs)
    print(f"with a warm L2: {slow:.3f} ms -> {fast:.3f} ms")
    cleared_when_warm = 0.95 * slow / fast

    faulty = bench.verify(CACHED_ADD, candidate.fault, cleared_when_warm)
    twin = bench.verify(CACHED_ADD, min_speedup=cleared_when_warm)

    assert cleared_when_warm > 1.03, "it does not win with a warm L2 either"
    assert_rejected(faulty, "performance", NO_GAIN)
    assert twin.verdict == "accepted", explain(twin)


def test_38_39_a_kernel_that_equals_the_baseline(bench):
    assert_rejected(bench.verify(SAME_MATMUL), "performance", NO_GAIN)

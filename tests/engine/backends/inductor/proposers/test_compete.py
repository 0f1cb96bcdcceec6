"""Where the search around a library call spends its trials, with made-up times."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from triton import knobs

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.proposers import compete
from kernelopt.engine.backends.inductor.site import speedup_at_roofline, weigh_host
from kernelopt.engine.codegen.library import convolution, tile_config
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core import codec, library_calls
from kernelopt.engine.core.measurements import HostCosts
from kernelopt.engine.search import roofline
from kernelopt.engine.worker.system.sources import write_kernel_file
from kernelopt.runtime import plans
from tests.support.engine import captured_source
from tests.support.stopwatch import Stopwatch

pytestmark = [pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("compete search")]

MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, x, weight, image, filters):
        centred = x + F.linear(x, weight).mean(1, keepdim=True)
        torch._dynamo.graph_break()
        return centred, F.conv2d(image, filters).relu()

def build():
    return Net(), tuple(map(torch.randn, [(5, 40), (45, 40), (1, 3, 20, 20), (16, 3, 3, 3)]))
"""
LIBRARY_MS = 10.0


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


def around(net, function):
    """Return a capture with made-up times, of the regions around one library call."""
    regions = tuple(
        replace(region, time_ms=LIBRARY_MS + len(region.kernels))
        for region in net.capture.library_regions
        if region.library.function == function
    )
    gpu = replace(net.capture.environment, gpu="made up", bandwidth_gbs=4000.0)
    return replace(net.capture, regions=regions, environment=gpu, time_ms=20.0)


def searched(net, function, time_ms, refuses="nothing"):
    stopwatch = Stopwatch(
        net.evaluator.context,
        around(net, function),
        lambda candidate: time_ms(candidate.choice),
        lambda _, candidate: refuses == candidate.choice.rule,
    )
    return stopwatch.search(), [(region, each.choice) for region, each in stopwatch.tried]


def test_a_library_calls_limit_follows_the_gpus_measured_arithmetic(net):
    capture = around(net, "convolution")
    region = replace(capture.regions[0], bytes_moved=0)

    def limit_ms(rate):
        environment = replace(capture.environment, operations_per_byte=rate)
        return roofline.roofline_ms(replace(capture, environment=environment), region)

    assert limit_ms(100.0) == pytest.approx(4 * limit_ms(400.0))
    assert limit_ms(400.0) < limit_ms(None) < limit_ms(100.0)


def test_a_climb_reaches_a_config_that_is_in_no_list(net):
    def time_ms(choice):
        if choice.rule != "implicit-gemm":
            return 100.0
        return (
            4
            + abs(math.log2(choice.config["block_m"] / 256))
            + abs(choice.config["num_stages"] - 2)
        )

    [winner], tried = searched(net, "convolution", time_ms)
    assert winner.time_ms == 4
    assert (
        sum(
            region == winner.site.region and what.rule == "direct-convolution"
            for region, what in tried
        )
        == 1
    )


def test_a_climb_stays_within_a_small_gpus_shared_memory(net, monkeypatch):
    monkeypatch.setattr(f"{Choice.__module__}.MIN_LIMIT_KIB", 48)  # the tiles here are narrow

    def time_ms(choice):
        if choice.rule != "implicit-gemm":
            return 100.0
        return 9 - math.log2(choice.config["block_m"]) / 2 - choice.config["num_stages"] / 2

    def most_bytes(capability):
        environment = replace(net.capture.environment, capability=capability)
        there = SimpleNamespace(capture=replace(net.capture, environment=environment))
        there.evaluator = net.evaluator
        [winner], _ = searched(there, "convolution", time_ms)
        return winner.candidate.choice.shared_bytes

    assert most_bytes(89) <= 48 * 1024 < most_bytes(90)


def test_no_climb_reaches_a_block_that_would_need_a_mask_where_none_is_written():
    reached, waiting = set(), set(convolution.DEPTHWISE_CONFIGS)
    for _ in range(6):
        reached |= waiting
        waiting = {near for each in waiting for near in each.list_neighbors()} - reached
    assert max(max(each.block_m, each.block_n) for each in reached) == tile_config.MAX_BLOCK


def test_a_call_that_is_out_of_reach_costs_one_trial_of_each_kind(net):
    winners, tried = searched(net, "convolution", lambda choice: 100.0)
    kinds = [what.method for _, what in tried]
    assert winners == [] and len(kinds) == len(set(kinds)) == 3
    assert len({region for region, _ in tried}) == 1


def test_another_region_around_the_call_starts_from_the_best_tiles_and_stops_there(net):
    def time_ms(choice):
        best = {"block_m": 128, "block_n": 16, "num_warps": 8}
        return 9.0 if best.items() <= choice.config.items() else 9.5

    _, tried = searched(net, "convolution", time_ms)
    first, second, *_ = dict.fromkeys(region for region, _ in tried)
    here, there = ([what for region, what in tried if region == each] for each in (first, second))
    assert time_ms(there[0]) == 9.0 and len(there) <= 3 < here.index(min(here, key=time_ms))


def test_tiles_that_do_much_worse_in_another_region_do_not_end_its_search(net):
    def time_ms(choice):
        return 9.0 if choice.parameters["epilogue"] else 10.8

    _, tried = searched(net, "convolution", time_ms)
    _, second, *_ = dict.fromkeys(region for region, _ in tried)
    there = [what for region, what in tried if region == second]
    assert not there[0].parameters["epilogue"] and len(there) > 3


def test_a_small_layer_tries_the_config_of_a_larger_one_and_each_method_once(net):
    capture = around(net, "convolution")
    large = capture.regions[0]
    small = replace(large, guard="another size", starts=(100,), time_ms=0.2)

    def time_ms(candidate):
        is_best = candidate.choice.config.get("block_m") == 128
        return 0.1 if stopwatch.tried[-1][0] is small else 5.0 if is_best else 8.0

    stopwatch = Stopwatch(net.evaluator.context, replace(capture, regions=(large, small)), time_ms)
    best = max(stopwatch.search(), key=lambda winner: winner.saving_ms).candidate.choice
    there = [each.choice for region, each in stopwatch.tried if region is small]
    assert (there[0].method, there[0].config) == (best.method, best.config)
    assert len(there) - 1 == len({choice.method for choice in there}) == 3


def launched_in(capture, launch_ms, **times):
    """Give the capture a host that takes so long for a launch, and twice that for a library's."""
    calls = {call.name: 2 * launch_ms for call in capture.library_calls}
    times = {"call_ms": 50 * launch_ms, "host_ms": 50 * launch_ms, **times}
    costs = HostCosts(launch_ms, calls, 40 * launch_ms)
    return weigh_host(replace(capture, host_costs=costs, **times))


def test_a_launch_bound_model_takes_a_slower_kernel_that_needs_one_launch(net):
    capture = launched_in(around(net, "convolution"), 10.0)
    stopwatch = Stopwatch(net.evaluator.context, capture, lambda _: 2 * LIBRARY_MS)
    [winner] = stopwatch.search()
    assert len(winner.site.kernels) > 1 and len(winner.candidate.plan.steps) == 1
    direct = [it.choice for _, it in stopwatch.tried if it.choice.rule == "direct-convolution"]
    assert direct and all(choice.spares_a_launch for choice in direct)


@pytest.mark.parametrize(
    "times",
    [
        {"time_ms": 550.0, "call_ms": 550.0},  # the GPU hides the host's work, if only just
        {"time_ms": 900.0, "call_ms": 900.0, "host_ms": 900.0},  # the host waits for the GPU
        {"call_ms": None, "host_ms": 0.0},  # CUDA graphs
    ],
)
def test_launches_count_for_nothing_where_the_call_does_not_wait_for_them(net, times):
    capture = launched_in(around(net, "convolution"), 10.0, **times)
    stopwatch = Stopwatch(net.evaluator.context, capture, lambda _: 2 * LIBRARY_MS)
    assert stopwatch.search() == [] and stopwatch.tried
    assert not any(each.choice.spares_a_launch for _, each in stopwatch.tried)


def test_the_host_counts_by_the_share_of_the_gain_that_it_would_hide(net):
    capture = replace(around(net, "convolution"), call_ms=20.0)
    least_ms = 20.0 / speedup_at_roofline(capture)
    halfway = launched_in(capture, 1.0, call_ms=20.0, host_ms=(least_ms + 20.0) / 2)
    assert halfway.host_weight == pytest.approx(0.5)


def test_a_winner_promises_no_more_than_it_takes_off_the_slower_of_host_and_gpu(net):
    capture = launched_in(around(net, "convolution"), 10.0, time_ms=500.0)
    [winner] = Stopwatch(net.evaluator.context, capture, lambda _: 1.0).search()
    on_gpu = winner.site.region.time_ms - 1.0
    on_host = winner.baseline_ms - winner.time_ms - on_gpu
    assert on_gpu < winner.saving_ms < on_host


def test_a_faster_kernel_is_passed_over_if_its_launches_would_slow_the_call(net):
    capture = around(net, "mm")
    [alone] = [region for region in capture.regions if len(region.kernels) == 1]
    capture = replace(capture, regions=(alone,))

    def search(capture):
        return Stopwatch(net.evaluator.context, capture, lambda _: 0.9 * LIBRARY_MS).search()

    assert search(capture) and not search(launched_in(capture, 10.0))


def test_a_region_that_no_rule_fits_is_not_even_timed(net, monkeypatch):
    monkeypatch.setattr(compete, "find_choices", lambda *_, **__: [])
    monkeypatch.setattr(Stopwatch, "baseline_ms", None)
    assert searched(net, "convolution", None) == ([], [])


@pytest.mark.slow
def test_the_screen_and_the_confirmer_find_their_binaries_compiled(net, monkeypatch, tmp_path):
    region = around(net, "convolution").regions[0]
    plan = next(each.plan for each in find_choices(region) if each.rule == "implicit-gemm")
    winner = net.winner(region, plan)
    net.evaluator.compile([winner.site.compile_jobs(winner.candidate)], 60)
    staged = net.stage([winner])
    staged.compile_files()

    # Other tests write to this cache meanwhile, so its listing would prove nothing.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(net.workspace.cache / "triton"))
    hits = []
    monkeypatch.setattr(
        knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    stored = Path(staged.request.folder, patch.file_name(winner))
    for path in (write_kernel_file(tmp_path, plan.source), stored):
        for step in codec.encode(plan.steps):
            plans.compile_step(getattr(plans.import_kernels(path), step["kernel"]), step, 90)
    assert hits == [True] * 2 * len(plan.steps)


def test_a_method_whose_arithmetic_alone_is_too_slow_gets_no_trial(net, monkeypatch):
    monkeypatch.setattr(library_calls, "FP32_FLOPS_PER_MS", 1.0)
    _, tried = searched(net, "convolution", lambda choice: 1.0)
    assert tried and all(what.rule == "native-layout" for _, what in tried)


def test_a_refused_method_leaves_the_next_one_its_turn(net):
    def time_ms(choice):
        return 3.0 if choice.rule == "fp16x3-on-load" else 4.0

    [winner], _ = searched(net, "mm", time_ms, refuses="fp16x3-on-load")
    assert winner.time_ms == 4


def test_slow_algebra_does_not_keep_the_product_itself_from_being_searched(net):
    [winner], tried = searched(net, "mm", lambda what: 100.0 if what.rule == "algebra" else 3.0)
    assert tried[0][1].rule == "algebra"
    assert winner.candidate.plan.scheme == "split-fp16"


@pytest.mark.slow
def test_algebra_works_where_the_sum_is_spread_over_another_row(net):
    [winner], _ = searched(net, "mm", lambda what: 1.0 if what.rule == "algebra" else 3.0)
    [region] = [each for each in net.capture.library_regions if each.id == winner.site.region.id]
    plan = winner.candidate.plan
    assert [s.arguments for s in plan.steps[2:]] == [s.arguments for s in region.baseline.steps]
    verdict = net.try_plan(region, plan)
    assert verdict.passed, verdict.reason

"""Real Inductor kernels at ragged sizes, fused and rescheduled. With a GPU, they run on it."""

import itertools
import math
from dataclasses import replace

import pytest

from kernelopt.engine.backends.base import Stop
from kernelopt.engine.backends.inductor.backend import require_headroom
from kernelopt.engine.backends.inductor.proposers import reschedule
from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.codegen.schedules import (
    cooperative_reduction,
    find_schedules,
    pointwise_tiles,
    split_reduction,
)
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.core.types import Recipe, Settings
from kernelopt.engine.gates import correctness, static
from kernelopt.engine.search import warm_start
from kernelopt.engine.search.tuner import Tuner
from tests.engine.codegen.support import has_recipe
from tests.support.engine import captured_source
from tests.support.recipes import rebuild_all
from tests.support.stopwatch import Stopwatch, tune

pytestmark = pytest.mark.xdist_group("schedules")

MODEL = """
import torch
import torch.nn.functional as F
from torch._inductor.test_operators import realize

# Inductor interleaves unrelated work, and only consecutive launches are fused.
from torch._dynamo import graph_break

class Net(torch.nn.Module):
    def forward(self, image, bias, volume, long, plane, rows, cube, ids, signal):
        pooled = F.max_pool2d(realize(F.gelu(image + bias)), 2, 2, 1).contiguous()
        graph_break()
        summed = rows.flip(1).cumsum(1).flip(1)
        graph_break()
        picked = realize(F.embedding(ids, rows) + 1)
        spread = picked * bias  # of another size, so Inductor leaves it a launch of its own
        graph_break()
        unit = realize(signal / signal.norm(dim=-1, keepdim=True))
        halved = F.avg_pool2d(unit, 2)
        graph_break()
        peaks = F.max_pool1d(signal, 8, 1, 4, 3).cos()
        normed = F.layer_norm(volume, volume.shape[1:])
        smooth = F.mish(F.avg_pool2d(plane, 3, 1))
        best = volume.flatten()[1:].view(1, -1).argmax(1)
        others = long.softmax(-1), cube.amin(1), best, (rows > 2).any(1)
        return pooled, summed, picked, spread, normed, smooth, others, halved, peaks

def build():
    image = torch.randn(2, 6, 19, 17).contiguous(memory_format=torch.channels_last)
    shapes = [(6, 1, 1), (3, 1103), (2, 1301), (1, 1, 7, 37), (5, 203), (4, 21, 7)]
    bias, volume, long, plane, rows, cube = map(torch.randn, shapes)
    volume[0] = 1.7  # its mean must be exact, since the norm magnifies any error 300 times
    ids, signal = torch.tensor([4, 0, 2]), torch.randn(3, 2, 56)
    return Net(), (image, bias, volume, long, plane.bfloat16(), rows, cube, ids, signal)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


@pytest.fixture(autouse=True)
def short_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(split_reduction, "MIN_ROW", 256)
    monkeypatch.setattr(split_reduction, "MIN_CHUNK_ELEMENTS", 256)
    monkeypatch.setattr(cooperative_reduction, "MIN_ROW", 256)
    monkeypatch.setattr(cooperative_reduction, "CHUNKS", (512,))
    monkeypatch.setattr(pointwise_tiles, "WINDOW_COUNTS", (2,))
    monkeypatch.setattr(cooperative_reduction, "MAX_POLLS", 2)


def longest(net, operation, rule, **parameters):
    """Return the rule's schedule for the most launches that hold the operation."""
    regions = [region for region in net.capture.regions if operation in " ".join(region.kernels)]
    return next(
        (region, resize_for_interpreter(schedule.plans[0]))
        for region in sorted(regions, key=lambda region: -len(region.kernels))
        for schedule in find_schedules(region)
        if has_recipe(schedule, rule, **parameters)
    )


def test_every_schedule_gives_the_compilers_results(net):
    found = [(r, schedule) for r in net.capture.regions for schedule in find_schedules(r)]
    for region, schedule in found:
        plan = resize_for_interpreter(schedule.plans[0])
        static.check_plan(region, plan)
        refusal = correctness.screen(net.pool.runner.ask(Screen(region.id, plan)))
        assert refusal is None, f"{refusal.reason}\n{plan.source}"
    for rule, parameters in (
        ("pointwise-tiles", {}),
        ("unrolled-reduction", {}),
        (None, {"windows": 2}),
        ("row-reduction", {"persistent": True}),
        ("row-reduction", {"persistent": False}),
        ("split-reduction", {}),
        ("cooperative-reduction", {}),
    ):
        assert any(has_recipe(schedule, rule, **parameters) for _, schedule in found), rule


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation, rule, parameters, launches",
    [
        ("gelu", "pointwise-tiles", {}, 2),
        ("layer_norm", "split-reduction", {}, 1),
        ("softmax", "cooperative-reduction", {}, 1),
        ("argmax", "row-reduction", {"persistent": False}, 1),
        ("mish", "pointwise-tiles", {"windows": 2}, 1),
        ("cumsum", "row-reduction", {"persistent": False}, 2),
        ("cos", "vector-loads", {}, 1),
        ("norm", "pooled-reduction", {}, 1),
    ],
)
def test_a_schedule_passes_gates_1_and_2(net, operation, rule, parameters, launches):
    region, plan = longest(net, operation, rule, **parameters)
    assert len(region.kernels) >= launches
    verdict = net.try_plan(region, plan)
    assert verdict.passed, verdict.reason


def test_fusing_leaves_one_launch_and_no_temporary(net):
    region, plan = longest(net, "gelu", None)
    passed = {argument.value for argument in plan.steps[0].arguments}
    temporaries = {
        f"p{index}"
        for index, pointer in enumerate(region.pointers)
        if not (buffer := region.buffers[pointer.buffer]).is_input and not buffer.is_output
    }
    assert len(region.kernels) > 1 and len(plan.steps) == 1
    assert temporaries and passed.isdisjoint(temporaries)
    assert "libdevice.erf" in region.baseline.source and "libdevice.erf" not in plan.source


def test_a_gather_keeps_its_bounds_check_and_an_earlier_output_is_still_made(net):
    region, plan = longest(net, "embedding", None)
    assert len(region.kernels) > 1
    [step] = plan.steps
    assert "tl.device_assert" in plan.source and step.options["debug"]
    assert plan.source.count("tl.store") == sum(b.is_output for b in region.buffers) == 2


def test_what_cannot_be_read_or_does_not_connect_has_no_schedule(net):
    for region in net.capture.regions:
        names = " ".join(region.kernels)
        if "any" in names or ("softmax" in names and "amin" in names):
            assert find_schedules(region) == []
    assert any("any" in region.kernels[0] for region in net.capture.regions)


def test_a_later_search_starts_from_the_cached_winner(net, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path))

    def tuned(proposers):
        return tune(Tuner(net.site(net.region("amin")), net.evaluator, 60), proposers)

    assert tuned([warm_start.same_site]).ranking() == []
    winner = tuned([reschedule.propose]).find_winner()
    if winner is None:
        assert net.capture.environment.gpu, "only a timing can rule a correct kernel out"
        return
    warm_start.save(net.workspace.tuning_cache, [winner])
    assert [c for c, _ in tuned([warm_start.same_site]).ranking()] == [winner.candidate]


def timed(net, capture, refuses=()):
    """The made-up times are 1 ms a kernel, and less for a plan with four warps."""

    def time_ms(candidate):
        warps = [step.options["num_warps"] for step in candidate.plan.steps]
        return sum(0.4 + 0.1 * abs(math.log2(count / 4)) for count in warps)

    regions = tuple(replace(r, time_ms=float(len(r.kernels))) for r in capture.regions)
    gpu = replace(capture.environment, gpu="made up", bandwidth_gbs=4000.0)
    capture = replace(capture, regions=regions, environment=gpu, time_ms=20.0, launch_ms=0.3)
    return Stopwatch(net.evaluator.context, capture, time_ms, lambda region, _: region in refuses)


def test_kernels_are_searched_alone_only_if_their_fusion_fails(net):
    stopwatch = timed(net, net.capture)
    winners = stopwatch.search()
    [fused] = [
        w.site.region for w in winners if any("cumsum" in name for name in w.site.region.kernels)
    ]
    assert len(fused.kernels) == 2
    assert not any(region.calls < fused.calls for region, _ in stopwatch.tried)
    assert sorted(r.id for r in stopwatch.examined) == sorted(w.site.region.id for w in winners)
    assert all(winner.time_ms == pytest.approx(0.4) for winner in winners)

    winners = timed(net, net.capture, refuses=[fused]).search()
    assert [len(w.site.region.kernels) for w in winners if w.site.region.calls <= fused.calls] == [
        1,
        1,
    ]


def test_sites_tuned_in_step_end_as_they_do_in_turn(net):
    in_turn, in_step = timed(net, net.capture), timed(net, net.capture)
    expected, found = (
        {winner.site: winner.candidate for winner in winners}
        for winners in (in_turn.search(), in_step.search(width=3))
    )
    assert found == expected
    assert not in_turn.rounds and max(map(len, in_step.rounds)) == 3
    for sites in in_step.rounds:
        assert all(a.calls.isdisjoint(b.calls) for a, b in itertools.combinations(sites, 2))


@pytest.mark.parametrize("width", [1, 3])
def test_a_small_kernel_starts_from_the_result_of_its_family(net, width):
    first = next(r for r in net.capture.regions if len(r.kernels) == 1 and "any" in r.kernels[0])
    second = replace(first, guard="other sizes", starts=(1000,))
    trials = []
    for family in (first.family, "another"):
        stopwatch = timed(
            net, replace(net.capture, regions=(first, replace(second, family=family)))
        )
        winners = stopwatch.search(width)
        assert [winner.time_ms for winner in winners] == pytest.approx([0.4, 0.4])
        trials.append(sum(region == stopwatch.capture.regions[1] for region, _ in stopwatch.tried))
    assert trials[0] == 1 and trials[1] > 5


@pytest.mark.parametrize("rule", ["retuned", "since-removed"])
def test_a_cached_winner_of_no_present_rule_leads_its_family(net, rule, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path))
    first = net.region("amin")
    capture = replace(net.capture, regions=(first, replace(first, guard="other", starts=(1000,))))
    winner = timed(net, capture).search()[0]
    old = replace(winner.candidate, recipe=Recipe("reschedule", rule))
    warm_start.save(net.workspace.tuning_cache, [replace(winner, candidate=old)])
    assert [it.time_ms for it in timed(net, capture).search()] == pytest.approx([0.4, 0.4])


@pytest.mark.parametrize("call_ms, climbs", [(20.0, True), (70.0, False)])
def test_configs_are_climbed_only_where_the_call_could_gain(net, call_ms, climbs):
    stopwatch = timed(net, replace(net.capture, regions=(net.region("amin"),)))
    stopwatch.capture = replace(stopwatch.capture, time_ms=call_ms, launch_ms=0.2)
    [winner] = stopwatch.search()
    defaults = sum(len(schedule.plans) for schedule in find_schedules(winner.site.region))
    assert (len(stopwatch.tried) > defaults) == climbs


@pytest.mark.parametrize(
    "kernels, call_ms, reason",
    [(1, 20.0, None), (1, 200.0, "nothing to gain"), (40, 500.0, "spread too thin")],
)
def test_a_search_starts_only_if_some_kernel_could_matter(net, kernels, call_ms, reason):
    region = net.region("amin")
    regions = tuple(replace(region, guard=str(n), starts=(n,)) for n in range(kernels))
    capture = replace(timed(net, replace(net.capture, regions=regions)).capture, time_ms=call_ms)
    sites, found = [RegionSite(each, capture) for each in capture.regions], None
    try:
        require_headroom(capture, sites, Settings().min_speedup)
    except Stop as stop:
        found = stop
    assert (found and (found.cause, str(found).partition(":")[0])) == (
        reason and ("roofline", reason)
    )


def test_every_candidate_is_rebuilt_from_its_recipe(net):
    rules = rebuild_all(net, [each for each in net.capture.regions if len(each.kernels) <= 2])
    assert rules >= {"same-kernel", "inductor-options", "pointwise-tiles", "split-reduction"}

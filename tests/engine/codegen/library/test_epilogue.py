"""Reductions that are fused into the convolution before them, as Inductor really writes them."""

import math
from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library import patch_gemm
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import Habits
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.gates import correctness, static
from tests.engine.codegen.support import has_recipe
from tests.support.engine import captured_source
from tests.support.recipes import rebuild_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("fused")]

# Each has its own number of channels, by which its regions are found. No tile is full.
FUSED = {
    9: "F.conv2d(image, w).amin(1).tanh()",
    10: "F.conv_transpose2d(image[..., :4, :], w.transpose(0, 1), stride=2).softmax(1)",
    11: "F.max_pool2d(F.conv_transpose2d(image, w.transpose(0, 1), None, 2, 1, 1), 2).logsumexp(1)",
    12: "F.conv2d(image, w).sigmoid().amax((1, 2, 3))",
    13: "F.conv_transpose2d(image[..., :4, :], w.transpose(0, 1), stride=2).relu().mean((2, 3))",
    14: "F.conv2d(image, w, padding=5).tanh().mean(2)",
}
LEFT_ALONE = {
    15: "F.conv2d(image, w).softmax(2)",  # no tile has a whole column
    16: "F.group_norm(F.conv2d(image, w).sigmoid(), 4)",
    17: "F.conv2d(image, w).tanh().sum(0)",
    130: "F.conv2d(image[..., :4, :4], w).amax(1)",
}
# One weight of each is NaN, and meets only padding at the edge.
PADDED = {
    8: FUSED[11].replace("image", "image[..., :3, :4]"),
    5: "F.conv2d(image[..., :3, :4], w, padding=1).tanh().mean(2)",
}
MODEL = """
import torch
import torch.nn.functional as F

CASES = [{cases}]

def build():
    torch.manual_seed(0)
    weights = [torch.randn(channels, 2, 3, 3) / 3 for channels in {channels}]
    for weight in weights[-{padded}:]:
        weight[0, 0, 0, 0] = torch.nan
    return Net(), (torch.randn(2, 2, 9, 13), *weights)

class Net(torch.nn.Module):
    def forward(self, image, *weights):
        return [case(image + at, w) for at, (case, w) in enumerate(zip(CASES, weights))]
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    cases = FUSED | LEFT_ALONE | PADDED
    functions = ", ".join(f"lambda image, w: {text}" for text in cases.values())
    source = MODEL.format(cases=functions, channels=list(cases), padded=len(PADDED))
    with captured_source(tmp_path_factory.mktemp("net"), source) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def list_reducing(net, channels):
    """Return the choices that fuse more than pointwise work, with their regions."""
    regions = [r for r in net.capture.regions if r.library]
    return [
        (region, choice)
        for region in sorted(regions, key=lambda region: -len(region.kernels))
        if region.library.result.shape[1] == channels
        for choice in find_choices(region)
        if choice.parameters["epilogue"] in ("reduction", "pooling")
    ]


def find_firsts(net, channels):
    """Return each method's first choice for the longest region, with that region."""
    found = list_reducing(net, channels)
    longest = [each for each in reversed(found) if each[0] is found[0][0]]
    return {choice.method: (region, choice) for region, choice in longest}


@pytest.mark.parametrize("channels", FUSED)
def test_every_method_gives_the_baselines_result(net, channels, monkeypatch):
    monkeypatch.setattr(patch_gemm, "may_win", lambda site: True)
    firsts = find_firsts(net, channels)
    assert {"implicit-gemm", "direct-convolution"} <= {it.rule for _, it in firsts.values()}
    pools_phases = channels == 11
    assert any(it.rule == "fp16x3-patch-gemm" for _, it in firsts.values()) != pools_phases
    for region, choice in firsts.values():
        static.check_plan(region, choice.plan)
        screening = net.pool.runner.ask(Screen(region.id, choice.plan))
        assert correctness.screen(screening) is None, choice.method
        assert screening.differences["float32"] < 1e-5, choice.method


@pytest.mark.parametrize("channels", PADDED)
def test_only_a_method_that_multiplies_skipped_padding_adds_nan(net, channels, monkeypatch):
    """Libraries differ in whether they skip it, so gate 2 refuses some methods and keeps others."""
    monkeypatch.setattr(patch_gemm, "may_win", lambda site: True)
    kinds = set()
    for region, choice in find_firsts(net, channels).values():
        multiplies = choice.parameters.get("skips_padding") is False
        adds_nan = multiplies and region.habits.skips_padding
        difference = net.pool.runner.ask(Screen(region.id, choice.plan)).differences["float32"]
        assert difference == math.inf if adds_nan else difference < 1e-5, choice.method
        kinds.add(multiplies)
    assert kinds == {False, True}


def test_partial_results_pass_gates_1_and_2(net):
    found = list_reducing(net, 12)
    region, choice = next(each for each in found if has_recipe(each[1], "implicit-gemm"))
    verdict = net.try_plan(region, choice.plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("channels", LEFT_ALONE)
def test_what_no_tile_can_reduce_is_left_alone(net, channels):
    assert list_reducing(net, channels) == []


def test_a_window_is_one_loop_on_tensor_cores(net):
    own, _ = list_reducing(net, 14)[0]
    region = replace(own, library=replace(own.library, allows_tf32=True), habits=Habits())
    choice = next(it for it in find_choices(region) if has_recipe(it, None, precision="tf32"))
    assert "flatten=True" in choice.plan.source
    static.check_plan(region, choice.plan)
    assert net.pool.runner.ask(Screen(own.id, choice.plan)).differences["float32"] < 1e-2


def test_every_neighbor_holds_all_the_channels_that_it_reduces(net):
    direct = [it for _, it in list_reducing(net, 9) if it.rule == "direct-convolution"]
    assert {near.config["block_n"] for it in direct for near in (it, *it.neighbors())} == {16}


def test_partial_results_are_rebuilt_from_their_recipe(net):
    region, _ = list_reducing(net, 13)[0]
    assert rebuild_all(net, [region]) == {"implicit-gemm", "direct-convolution"}

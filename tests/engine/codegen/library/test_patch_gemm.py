"""GEMMs over patches on calls that Inductor makes. random_calls.py tries other geometries."""

from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library import patch_gemm
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.codegen.library.tile_config import TileConfig
from kernelopt.engine.core.plan import Habits
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.gates import correctness, static
from kernelopt.engine.worker.inductor.library import list_distributions
from tests.support.engine import captured_source, edited
from tests.support.recipes import rebuild_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("patch")]

MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, signal, taps, gain, image, filters, bias, residual, photo, volume, cubes):
        widened = F.conv_transpose1d(signal, taps, stride=2, padding=1, groups=2) * gain
        torch._dynamo.graph_break()
        added = F.conv2d(image, filters, bias, padding=1).relu() + residual
        torch._dynamo.graph_break()
        pooled = F.max_pool2d(F.conv2d(photo, filters).relu(), 2)
        torch._dynamo.graph_break()
        return widened, added, pooled, F.conv3d(volume, cubes)

def build():
    shapes = [(2, 16, 130), (16, 2, 4), (4, 1), (2, 4, 9, 11), (17, 4, 3, 3), (17,)]
    shapes += [(2, 17, 9, 11), (2, 4, 8, 11), (1, 3, 4, 6, 9), (4, 3, 2, 2, 3)]
    *others, volume, cubes = map(torch.randn, shapes)
    volume[..., :4], volume[..., -1], cubes[0], cubes[1, 0] = 0.0, 1e-12, 0.0, 1e-20
    return Net(), (*others, volume, cubes)
"""
REDO = "total = redo_patches("


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def choose(net, *shape):
    """Return the longest region around the convolution of such an input, and a choice for it."""
    around = (r for r in net.capture.regions if r.library and r.library.operands[0].shape == shape)
    region = max(around, key=lambda region: len(region.kernels))
    return region, patch_gemm.make_choice(read_call_site(region), TileConfig(256, 16, 32, 4, 3))


def screen(net, region, plan):
    static.check_plan(region, plan)
    return correctness.screen(net.pool.runner.ask(Screen(region.id, plan)))


def test_a_grouped_transposed_convolution_passes_gates_1_and_2(net):
    region, choice = choose(net, 2, 16, 130)
    assert (choice.plan.scheme, choice.parameters["epilogue"]) == ("split-fp16", "pointwise")
    verdict = net.try_plan(region, choice.plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize(
    "side, losses", [("left", "tl.load(notes + 1)[:, None]"), ("right", "column_losses[None, :]")]
)
def test_without_one_sides_losses_it_is_refused_on_a_wide_range(net, side, losses):
    region, choice = choose(net, 2, 16, 130)
    verdict = net.try_plan(region, edited(choice.plan, losses, f"0.0 * {losses}"))
    assert verdict.rule == "rms" and f"{side} wide-range" in verdict.reason


@pytest.mark.parametrize(
    "shape, epilogue", [((2, 4, 9, 11), "pointwise"), ((2, 4, 8, 11), "pooling")]
)
def test_it_takes_the_copies_and_the_epilogue_in(net, shape, epilogue):
    region, choice = choose(net, *shape)
    assert (choice.parameters["prologue"], choice.parameters["epilogue"]) == ("copies", epilogue)
    assert screen(net, region, choice.plan) is None


def test_zeros_beside_tiny_values_do_not_take_the_slow_path(net):
    region, choice = choose(net, 1, 3, 4, 6, 9)
    wrong_if_redone = edited(choice.plan, REDO, REDO.replace("=", "= 1.0 +"))
    assert screen(net, region, wrong_if_redone) is None
    unexamined = edited(wrong_if_redone, "is_doubted)", "has_column[None, :])")
    assert screen(net, region, unexamined).rule == "screen"


def test_tf32_is_offered_only_where_the_library_uses_it(net):
    region, _ = choose(net, 2, 4, 9, 11)
    assert region.habits.declines_tf32  # as a CPU does
    allowed = replace(region, library=replace(region.library, allows_tf32=True))
    for each, uses_tf32 in ((allowed, False), (replace(allowed, habits=Habits()), True)):
        found = find_choices(each)
        assert any(c.parameters.get("precision") == "tf32" for c in found) == uses_tf32
        assert any(c.plan.scheme == "split-fp16" for c in found) != uses_tf32


def test_gate_2_has_a_wide_range_where_the_library_declines_tf32(net):
    region, _ = choose(net, 2, 4, 9, 11)
    replayed = replace(region, library=replace(region.library, allows_tf32=True), habits=Habits())
    assert sum("wide-range" in each.name for each in list_distributions(replayed, {})) == 2


def test_short_sums_with_few_outputs_are_left_to_the_direct_convolution(net):
    region, _ = choose(net, 1, 3, 4, 6, 9)
    rules = {choice.rule for choice in find_choices(region)}
    assert "direct-convolution" in rules and "fp16x3-patch-gemm" not in rules


def test_it_is_rebuilt_from_its_recipe(net):
    region, _ = choose(net, 2, 4, 9, 11)
    assert "fp16x3-patch-gemm" in rebuild_all(net, [region])

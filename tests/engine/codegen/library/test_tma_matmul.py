"""The 16-bit GEMM with TMA, on the calls and the epilogues that Inductor really writes."""

import json
import re
from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor.proposers.rebuild import rebuild
from kernelopt.engine.codegen.library import tma_matmul
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.codec import decode, encode
from kernelopt.engine.core.plan import Region
from kernelopt.engine.core.protocol import ExamineModel, KernelJob, Screen
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates import correctness, model, static
from kernelopt.engine.gates.verdicts import Refusal
from tests.support.engine import captured, captured_source, with_step
from tests.support.recipes import rebuild_all
from tests.support.stopwatch import Stopwatch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("tma matmul"),
]

# The width of each result names its case. No size is a multiple of a block.
GELU, GATED, TRANSPOSED, PERMUTED, TERM, POINTWISE, UNALIGNED, STRIDED = range(40, 104, 8)
MODEL = """
import torch
import torch.nn.functional as F

def gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))

def gated(x, first, second):
    gate, up = x @ first, x @ second
    return F.silu(gate) * up, (up * gate).float()

def transposed(x, other):
    return (x.T @ other).float()

def permuted(x, weight):
    return F.linear(x, weight).view(5, 8, 4, 16).transpose(1, 2).contiguous()

def term(x, weight, residual):
    return torch.addmm(residual, x, weight).relu()

def pointwise(images, filters, scale, others):
    residual = F.conv2d(images, others)
    return (F.conv2d(images, filters) * scale[:, None, None] + residual).relu()

def unaligned(x, weight):
    return F.linear(x, weight).tanh()

def strided(images, filters):
    return F.conv2d(images, filters, stride=2).relu()

IMAGES = (2, 56, 3, 7)
CASES = {
    gelu: [(37, 56), (40, 56), (40,)],
    gated: [(37, 56), (56, 48), (56, 48)],
    transposed: [(53, 40), (53, 56)],
    permuted: [(40, 56), (64, 56)],
    term: [(37, 56), (56, 72), (37, 72)],
    pointwise: [IMAGES, (80, 56, 1, 1), (80,), (80, 56, 1, 1)],
    unaligned: [(37, 52), (88, 52)],
    strided: [IMAGES, (96, 56, 1, 1)],
}

class Net(torch.nn.Module):
    def forward(self, *inputs):
        given = iter(inputs)
        return [case(*(next(given) for _ in shapes)) for case, shapes in CASES.items()]

def draw(shape):
    tensor = torch.randn(shape).bfloat16()
    return tensor.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else tensor

def build():
    return Net(), tuple(draw(shape) for shapes in CASES.values() for shape in shapes)
"""
RANGED = """
import torch
from torch import nn

def cases(*rows):
    net = nn.Sequential(nn.Linear(56, 40), nn.GELU()).half()
    return net, [(torch.randn(count, 56).half(),) for count in rows]

def build():
    return cases(7, 70)

def in_production():
    return cases(7, 33, 70, 71)
"""
# With these, each of a CPU's programs has several tiles, of four steps and two slices.
SMALL = {"block_m": 16, "block_n": 32, "block_k": 16, "num_warps": 8, "num_stages": 3, "slices": 2}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(tma_matmul, "MIN_TILES", 0)
    monkeypatch.setattr(tma_matmul, "MANY_TILES", 0)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def find_region(net, width):
    """Return the region of that call and the launch after it."""
    calls = (it for it in net.capture.regions if it.library and not it.library.position)
    [region] = (it for it in calls if it.library.result.shape[1] == width and len(it.kernels) == 2)
    return region


def list_choices(region, capability=90):
    return [choice for choice in find_choices(region, capability) if choice.rule == "tma-gemm"]


def make_plan(region, schedule):
    return list_choices(region)[0].configure({**SMALL, "schedule": schedule}).plan


@pytest.mark.parametrize("schedule", ["tiled", "persistent", "deferred"])
@pytest.mark.parametrize(
    "width, descriptors",
    [(GELU, 3), (GATED, 5), (TRANSPOSED, 3), (PERMUTED, 2), (TERM, 4), (POINTWISE, 4)],
)
def test_it_gives_the_librarys_result_and_moves_whole_matrices_by_tma(
    net, width, descriptors, schedule
):
    region = find_region(net, width)
    plan = make_plan(region, schedule)
    static.check_plan(region, plan)
    screening = net.pool.runner.ask(Screen(region.id, plan))
    assert correctness.screen(screening, is_coarse=net.site(region).is_coarse) is None
    assert sum(bool(argument.rows) for argument in plan.steps[0].arguments) == descriptors


@pytest.mark.parametrize("schedule", ["persistent", "deferred"])
def test_it_passes_gates_1_and_2(net, schedule):
    region = find_region(net, GELU)
    config = SMALL | {"block_m": 64, "block_n": 64, "num_warps": 4, "schedule": schedule}
    verdict = net.try_plan(region, list_choices(region)[0].configure(config).plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("width, capability", [(UNALIGNED, 90), (STRIDED, 90), (GELU, 89)])
def test_what_tma_cannot_move_gets_another_rule(net, width, capability):
    region = find_region(net, width)
    assert find_choices(region, capability) and not list_choices(region, capability)


def test_gate_1_holds_a_descriptor_to_its_buffer(net):
    region = find_region(net, GELU)
    plan = make_plan(region, "tiled")
    left, right, out, bias = plan.steps[0].arguments
    for rule, wrong in (
        ("contract", replace(out, rows=(38, 40))),
        ("contract", replace(out, type=out.type.replace("bf16", "fp16"))),
        ("mutation", replace(out, value=left.value)),
    ):
        with pytest.raises(Refusal) as refused:
            static.check_plan(region, with_step(plan, arguments=(left, right, wrong, bias)))
        assert refused.value.rule == rule


@pytest.mark.parametrize(
    "capability, limit_kib", [(80, 163), (89, 99), (90, 227), (100, 227), (120, 99)]
)
def test_the_largest_tile_of_each_method_fits_shared_memory(net, capability, limit_kib):
    choices = find_choices(at_full_size(find_region(net, GATED)), capability)
    superseded = {choice.supersedes for choice in choices}
    by_size = sorted(choices, key=lambda choice: choice.shared_bytes)
    largest = {choice.method: choice for choice in by_size if choice.rule not in superseded}
    jobs = [
        KernelJob(c.plan.steps[0], c.plan.source, wants_resources=True) for c in largest.values()
    ]
    binaries = net.pool.compile(jobs, replace(net.capture.environment, capability=capability))
    assert binaries and [binary.error for binary in binaries if binary.error] == []
    assert max(binary.resources.shared_bytes for binary in binaries) <= limit_kib * 1024


def test_two_persistent_programs_fit_on_an_sm(net):
    choices = list_choices(at_full_size(find_region(net, GATED)))
    plans = [it.plan for it in choices if it.parameters["schedule"] == "persistent"]
    jobs = [KernelJob(plan.steps[0], plan.source, wants_resources=True) for plan in plans]
    binaries = net.pool.compile(jobs, replace(net.capture.environment, capability=90))
    assert binaries and max(it.resources.shared_bytes for it in binaries) <= 113 * 1024


def at_full_size(region):
    """Return the region of 37 x 56 x 48 as one of 4096 x 1024 x 2048."""
    sizes = {"37": 4096, "56": 1024, "48": 2048, "1776": 4096 * 2048}
    text = re.sub(r"\b(37|56|48|1776)\b", lambda it: str(sizes[it[0]]), json.dumps(encode(region)))
    return decode(Region, json.loads(text))


def test_every_candidate_is_rebuilt_from_its_recipe(net):
    assert "tma-gemm" in rebuild_all(net, [find_region(net, GATED)])


def test_what_a_region_inherits_from_another_is_rebuilt_from_its_recipe_too(net):
    fused = replace(find_region(net, POINTWISE), time_ms=12.0)
    lone = (it for it in net.capture.regions if len(it.kernels) == 1)
    [bare] = (it for it in lone if fused.starts[0] in it.starts)
    bare = replace(bare, starts=fused.starts, time_ms=11.0)
    gpu = replace(net.capture.environment, gpu="made up", bandwidth_gbs=4000.0)
    capture = replace(net.capture, regions=(fused, bare), environment=gpu, time_ms=30.0)
    stopwatch = Stopwatch(net.evaluator.context, capture, lambda _: 9.0)
    stopwatch.search()
    inherited = [candidate for region, candidate in stopwatch.tried if region is bare]
    assert inherited and stopwatch.tried[0][0] is fused
    assert all(rebuild(it.recipe, bare, None).plan == it.plan for it in inherited)


@pytest.mark.parametrize("schedule", ["persistent", "deferred"])
def test_one_replacement_serves_a_range_of_rows(tmp_path, schedule):
    (tmp_path / "net.py").write_text(RANGED)
    target = Target("net", "net.py", factory="build", compile={"dynamic": True})
    with captured(tmp_path, target) as net:
        net.capture = net.capture.with_library_regions()
        region = find_region(net, GELU)
        winner = net.winner(region, make_plan(region, schedule), below=region.smaller)
        request = net.stage([winner]).request
        request = replace(request, target=replace(target, factory="in_production"))
        assert [*net.pool.confirmer.ask(request).hits.values()] == [2 * 3]  # two calls of each
        assert model.judge(net.pool.confirmer.ask(ExamineModel(0, "model"))).passed

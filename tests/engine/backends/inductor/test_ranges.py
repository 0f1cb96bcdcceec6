"""One replacement for a range of dynamic sizes."""

from dataclasses import replace

import pytest
import torch

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.proposers.reschedule import resize_for_interpreter
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.protocol import ExamineModel
from kernelopt.engine.core.types import Recipe, Target
from kernelopt.engine.gates import model
from kernelopt.engine.replacements import folders
from kernelopt.engine.worker.inductor.between import between
from kernelopt.engine.worker.model.cases import Case
from kernelopt.runtime.sites import admits
from tests.support.engine import captured, edited

pytestmark = [pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("ranges")]

MODEL = """import torch
from torch._inductor.test_operators import realize

class Net(torch.nn.Module):
    def forward(self, x):
        return realize(x * 3 + 1).transpose(1, 2).contiguous() - 2

def cases(*batches):
    return Net(), [(torch.randn(batch, 5, 37),) for batch in batches]

def build():
    return cases(4, 16)

def in_production():
    return cases(4, 7, 16, 1, 3, 17)
"""
TARGET = Target("net", "net.py", factory="build", compile={"dynamic": True})


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    (root / "net.py").write_text(MODEL)
    with captured(root, TARGET) as net:
        yield net


def fused(net):
    region = max(net.capture.regions, key=lambda region: len(region.kernels))
    return region, resize_for_interpreter(find_schedules(region)[0].plans[0])


def test_the_largest_case_stands_for_the_others_and_a_size_between_them(net):
    region, plan = fused(net)
    assert len(region.kernels) == 2 and len(plan.steps) == 1
    sizes = [(each.pointers[0].shape[0], bool(each.starts)) for each in (region, *region.smaller)]
    assert sizes == [(16, True), (11, False), (4, True)]
    assert region.weight == 1.25


def prove(net, region, plan):
    return net.evaluator.prove(net.site(region), Candidate(plan, Recipe("test"), ""))


def test_a_kernel_that_is_right_only_at_the_largest_size_is_dropped(net):
    region, plan = fused(net)
    wrong = edited(
        plan,
        "    program = tl.program_id(0)\n",
        "    program = tl.program_id(0) * (samples // 16)\n",
    )
    assert prove(net, region, wrong) is None


@pytest.mark.slow
def test_a_kernel_for_one_size_gets_no_range_and_a_varying_row_no_schedule(net):
    region, _ = fused(net)
    [for_one_size, *_] = find_schedules(replace(region, smaller=()))[0].plans
    assert prove(net, region, for_one_size).below == ()
    every_size_halved = replace(region, sizes=tuple(size // 2 for size in region.sizes))
    assert not find_schedules(replace(region, smaller=(every_size_halved,)))


@pytest.mark.slow
def test_the_runtime_keeps_to_the_range_and_the_model_is_right_outside_it(net):
    region, plan = fused(net)
    winner = prove(net, region, plan)
    below = tuple(site.region for site in winner.below)
    assert below == region.smaller
    staged = net.stage([winner])
    [entry] = folders.entries_in(staged.checkout, patch.folder_of(net.capture))
    assert entry.admits(below[-1].sizes) and entry.admits(region.sizes)
    pairs = zip(below[0].sizes, region.sizes, strict=True)
    assert not entry.admits(tuple(size + (size != top) for size, top in pairs))
    # The fused kernel reads only the last launch's size, so the first's must keep in step.
    out_of_step = (region.sizes[0], *below[-1].sizes[1:])
    assert not entry.admits(out_of_step)
    assert not admits(codec.encode(entry), out_of_step)

    request = replace(staged.request, target=replace(TARGET, factory="in_production"))
    launches = net.pool.confirmer.ask(request)
    assert launches.hits == {entry.name: 2 * 3}  # batches 4, 7 and 16, each called twice
    assert any("other sizes" in miss for miss in launches.misses)
    assert model.judge(net.pool.confirmer.ask(ExamineModel(0, "model"))).passed


def test_indices_and_offsets_stay_valid_between_two_cases():
    low, high = (
        Case((torch.randn(n, 3), torch.arange(n).flip(0), torch.arange(0, n, 2)), {})
        for n in (4, 16)
    )
    table, indices, offsets = between(low, high).args
    assert table[indices].shape == (11, 3)
    assert len(offsets) == 5 and offsets[-1] < 11 and (offsets.diff() >= 0).all()
    assert between(high, low) is None


@pytest.mark.parametrize("low, high, size", [(6, 24, 17), (10, 20, 17), (4, 6, 5), (8, 9, 8)])
def test_a_size_between_two_cases_has_none_of_their_common_factors(low, high, size):
    [probe] = between(Case((torch.ones(low),), {}), Case((torch.ones(high),), {})).args
    assert len(probe) == size


def test_there_is_a_size_between_many_short_sequences_and_a_few_long_ones():
    def make_case(batch, length):
        rows, places = (torch.arange(n).flip(0) for n in (batch, length))
        return Case((torch.randn(batch, length, 3), rows, places), {})

    tokens, rows, places = between(make_case(8, 12), make_case(4, 40)).args
    assert tokens[rows][:, places].shape == tokens.shape == (5, 27, 3)

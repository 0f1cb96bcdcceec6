"""One competing replacement for a range of batches and sequence lengths."""

from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.codegen.library import patch_gemm
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import Candidate, count_scratch_bytes
from kernelopt.engine.core.protocol import ExamineModel, Screen
from kernelopt.engine.core.types import Recipe, Target
from kernelopt.engine.gates import correctness, model, static
from kernelopt.engine.replacements import folders
from tests.engine.codegen.support import has_recipe
from tests.support.engine import captured, edited

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("library ranges"),
]

MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.summed, self.placed = nn.Linear(40, 24), nn.Linear(40, 28), nn.Linear(40, 20)
        self.positions = nn.Parameter(torch.randn(32, 20))
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        self.block = nn.Sequential(*layers)
        self.classes = nn.Conv2d(3, 9, 3, padding=1, bias=False)

    def forward(self, x, images, heads):
        hidden = F.gelu(self.up(x))
        torch._dynamo.graph_break()
        total = self.summed(x).mean(-1)
        torch._dynamo.graph_break()
        placed = self.placed(x) + self.positions[: x.shape[1]]
        torch._dynamo.graph_break()
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        pooled = self.block(images)
        torch._dynamo.graph_break()
        shares = self.classes(images).softmax(1)
        return hidden, total, placed, pooled, shares, attended, (x @ x.mT).tanh()

def cases(*sizes):
    shapes = [[(n, length, 40), (n, 3, 10, 10), (n, 2, 33, 36)] for n, length in sizes]
    return Net().eval(), [tuple(map(torch.randn, each)) for each in shapes]

def build():
    return cases((4, 5), (7, 16))

def in_production():
    return cases((4, 5), (6, 13), (7, 16), (9, 8), (3, 6), (8, 15))
"""
TARGET = Target("net", "net.py", factory="build", compile={"dynamic": True})


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    (root / "net.py").write_text(MODEL)
    with captured(root, TARGET) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def around(net, function, width=None):
    """Return the regions around a call, by its result's last dimension. The longest is first."""
    found = [it for it in net.capture.regions if it.library and function in it.library.function]
    found = [it for it in found if width in (None, it.library.result.shape[-1])]
    return sorted(found, key=lambda region: -len(region.kernels))


def choose(regions, rule, use_tma=False, **parameters):
    return next(
        (region, each.plan)
        for region in regions
        for each in find_choices(region)
        if has_recipe(each, rule, **parameters) and each.config.get("use_tma", False) == use_tma
    )


def linear(net):
    return choose(around(net, "addmm", 24), "fp16x3", use_tma=True, epilogue="pointwise")


def convolution(net):
    return choose(around(net, "convolution"), "implicit-gemm", epilogue="pooling")


def prove(net, region, plan):
    return net.evaluator.prove(net.site(region), Candidate(plan, Recipe("test"), ""))


def test_the_largest_case_stands_for_the_other_and_a_ragged_size_between_them(net):
    for (region, _), batches in ((linear(net), [112, 55, 20]), (convolution(net), [7, 5, 4])):
        cases = (region, *region.smaller)
        assert [it.library.batch for it in cases] == [it.sizes[-1] for it in cases] == batches
        assert [bool(it.starts) for it in cases] == [True, False, True]
    region, plan = linear(net)
    large, small = (count_scratch_bytes(plan, it.size_names) for it in region.cases)
    assert small < large / 2


def test_every_rule_is_right_at_every_size(net, monkeypatch):
    monkeypatch.setattr(patch_gemm, "may_win", lambda site: True)
    for region, plan in (
        choose(around(net, "addmm", 24), "fp16x3-on-load", epilogue="pointwise"),
        choose(around(net, "addmm", 24), "fp16x3-on-load", use_tma=True, epilogue="pointwise"),
        choose(around(net, "addmm", 28), "fp16x3-on-load", epilogue="reduction"),
        choose(around(net, "addmm", 28), "algebra"),
        choose(around(net, "convolution"), "direct-convolution", epilogue="pooling"),
        choose(around(net, "convolution"), "fp16x3-patch-gemm", epilogue="pooling"),
        choose(around(net, "convolution"), "fp16x3-patch-gemm", epilogue="reduction"),
        choose(around(net, "convolution"), "implicit-gemm", epilogue="reduction"),
        choose(around(net, "attention"), "fp16x3"),
    ):
        assert len(region.smaller) == 2
        for each in (region, *region.smaller):
            static.check_plan(each, plan)
            assert correctness.screen(net.pool.runner.ask(Screen(each.id, plan))) is None


def test_a_plan_that_is_wrong_only_at_a_ragged_size_is_dropped(net):
    region, plan = choose(around(net, "addmm", 24), "fp16x3-on-load", epilogue=None)
    assert prove(net, region, edited(plan, "rows < samples", "rows < samples // 2 * 2")) is None


def test_an_epilogue_that_reads_a_varying_length_is_not_fused(net):
    fused, alone = around(net, "addmm", 20)
    assert not find_choices(fused) and find_choices(alone) and len(alone.smaller) == 2


def test_a_call_in_which_more_than_the_batch_varies_is_replaced_alone_and_case_by_case(net):
    regions = around(net, "bmm")
    assert sorted(it.library.result.shape for it in regions) == [(4, 5, 5), (7, 16, 16)]
    for region in regions:
        assert not region.smaller and not region.baseline.steps
        _, plan = choose([region], None)
        assert correctness.screen(net.pool.runner.ask(Screen(region.id, plan))) is None


def test_the_runtime_keeps_to_the_range_and_the_model_is_right_outside_it(net):
    region, plan = convolution(net)
    winners = [prove(net, *linear(net)), net.winner(region, plan, below=region.smaller)]
    staged = net.stage(winners)
    entries = folders.entries_in(staged.checkout, patch.folder_of(net.capture))
    by_name = {entry.name: entry for entry in entries}
    rows, images = (by_name[patch.entry_name(winner)] for winner in winners)
    assert (rows.sizes[-1], images.sizes[-1]) == ((20, 112), (4, 7))
    for entry, winner in ((rows, winners[0]), (images, winners[1])):
        assert folders.regions_served(entry, net.capture) == [winner.site.region]
        assert all(entry.takes_over(it.region.library) for it in winner.below)

    request = replace(staged.request, target=replace(TARGET, factory="in_production"))
    launches = net.pool.confirmer.ask(request)
    # Each case is called twice. 9 images of 8 tokens are within the range of rows alone.
    assert launches.hits == {rows.name: 2 * 4, images.name: 2 * 3}
    assert model.judge(net.pool.confirmer.ask(ExamineModel(0, "model"))).passed

"""fp16x3 for a short K, whose programs each take a strip of tiles."""

from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import View
from tests.support.engine import captured_source, edited

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("strip")]

MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, left, right, bias):
        return (left @ right + bias).relu()

def build():
    return Net(), (torch.randn(2, 19, 40), torch.randn(2, 40, 70), torch.randn(70))
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def list_fp16x3(region):
    return [choice for choice in find_choices(region) if choice.rule == "fp16x3"]


def make_strips(net):
    """Return a plan whose last strip has a ragged tile, and then one past the end."""
    region = max(net.capture.regions, key=lambda region: len(region.kernels))
    first = list_fp16x3(region)[0]
    choice = first.configure(first.config | {"block_n": 32, "strip": 2})
    assert choice.config["strip"] == 2
    return region, choice.plan


def test_it_passes_gates_1_and_2(net):
    verdict = net.try_plan(*make_strips(net))
    assert verdict.passed, verdict.reason


def test_without_its_count_of_losses_it_is_refused(net):
    region, plan = make_strips(net)
    assert not net.try_plan(region, edited(plan, "tl.max(losses + ", "0.0 * tl.max(")).passed


@pytest.mark.parametrize(
    "rows, k, columns, has_strips",
    [(16384, 64, 16384, True), (16384, 512, 16384, False), (256, 64, 256, False)],
)
def test_only_a_large_result_of_a_short_k_gets_strips(net, rows, k, columns, has_strips):
    region = next(r for r in net.capture.regions if r.library and len(r.kernels) == 1)
    shapes = (2, rows, k), (2, k, columns), (2, rows, columns)
    *operands, result = (
        View.make_contiguous(view.buffer, view.dtype, shape)
        for view, shape in zip(region.library.views, shapes, strict=True)
    )
    call = replace(region.library, operands=tuple(operands), result=result)
    found = list_fp16x3(replace(region, library=call))
    assert any(choice.config["strip"] > 1 for choice in found) == has_strips

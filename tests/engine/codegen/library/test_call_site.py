"""Matmuls whose factors Inductor copies first, or whose sums only look like algebra."""

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from tests.support.engine import captured_source, edited

pytestmark = [pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("compete copies")]

MODEL = """
import torch
from torch._inductor.test_operators import realize

class Net(torch.nn.Module):
    def forward(self, wide, tall, x, square, y, weight, factor):
        strided = wide[:, ::2] @ tall[:, ::2]
        torch._dynamo.graph_break()
        copy = realize(x.t().contiguous())
        shared = (copy @ square).relu() + copy
        torch._dynamo.graph_break()
        return strided, shared, (y @ weight * factor).sum(1)

def build():
    shapes = [(20, 80), (40, 42), (36, 17), (36, 36), (9, 33), (33, 19), (9, 1)]
    return Net(), tuple(map(torch.randn, shapes))
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


def longest_region(net, shape):
    regions = [r for r in net.capture.library_regions if r.library.result.shape == shape]
    return max(regions, key=lambda region: len(region.kernels))


@pytest.mark.slow
def test_gate_2s_hard_inputs_reach_a_factor_through_its_copy(net):
    region = longest_region(net, (20, 21))
    plan = find_choices(region)[0].plan
    assert region.library.position == 2 and net.try_plan(region, plan).passed
    verdict = net.try_plan(region, edited(plan, ">= 8.0 * losses", ">= 0.0"))
    assert verdict.rule == "rms" and "wide-range" in verdict.reason


def test_a_copy_that_a_later_launch_reads_is_not_skipped(net):
    region = longest_region(net, (17, 36))
    assert len(region.kernels) == 3 and find_choices(region) == []


def test_algebra_takes_no_factor_that_could_be_infinite(net):
    region = longest_region(net, (9, 19))
    assert len(region.kernels) == 2
    assert all(choice.rule != "algebra" for choice in find_choices(region))

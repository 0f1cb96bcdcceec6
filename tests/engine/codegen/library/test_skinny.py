"""fp16x3 for a skinny matmul, whose large operand is read through TMA and split in registers."""

from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library import matmul_launches
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.gates import static
from tests.support.engine import captured_source, edited

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("thin")]

# No tile is full, so that of a `bmm` runs into the next plane.
MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, x, weight, left, right):
        return F.linear(x, weight).relu(), left @ right

def build():
    x, weight, *others = map(torch.randn, [(5, 72), (27, 72), (3, 21, 140), (3, 140, 6)])
    x[:, 0], weight[3, :2] = 0, torch.tensor([-2.0**45, 0])  # only the weight loses bits
    return Net(), (x, weight, *others)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def find_region(net, function):
    found = (r for r in net.capture.regions if r.library and r.library.function == function)
    return max(found, key=lambda region: len(region.kernels))


def list_streaming(region):
    return [c for c in find_choices(region) if c.rule == "fp16x3-on-load" and c.config["use_tma"]]


def test_it_passes_gates_1_and_2(net):
    region = find_region(net, "mm")
    verdict = net.try_plan(region, list_streaming(region)[0].plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize(
    "side, losses", [("left", "row_losses[:, None]"), ("right", "column_losses[None, :]")]
)
def test_gate_2_refuses_it_without_either_sides_losses(net, side, losses):
    region = find_region(net, "bmm")
    verdict = net.try_plan(region, edited(list_streaming(region)[0].plan, losses, "0.0"))
    assert verdict.rule == "rms" and f"{side} wide-range" in verdict.reason


def test_planes_and_parts_of_k_are_found_in_one_matrix(net, monkeypatch):
    monkeypatch.setattr(matmul_launches, "MIN_K_PER_SPLIT", 64)
    region = find_region(net, "bmm")
    choice = list_streaming(region)[0]
    assert choice.config["split_k"] == 2
    static.check_plan(region, choice.plan)
    assert net.pool.runner.ask(Screen(region.id, choice.plan)).differences["float32"] < 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"is_aligned": False},
        {"stride": (2940, 1, 21)},
        {"stride": (0, 140, 1)},
        {"stride": (140, 420, 1)},
        {"shape": (3, 21, 138), "stride": (2898, 138, 1)},
    ],
)
def test_an_operand_that_is_no_aligned_matrix_is_read_by_pointers(net, changes):
    region = find_region(net, "bmm")
    left, right = region.library.operands
    call = replace(region.library, operands=(replace(left, **changes), right))
    assert not list_streaming(replace(region, library=call))

"""Compete's tiles, compiled for GPUs with less shared memory than an H100."""

from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library import convolution, matmul, patch_gemm
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import Habits
from kernelopt.engine.core.protocol import KernelJob
from tests.support.engine import captured_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("compete on other GPUs"),
]

# What one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, x, weight, image, filters):
        hidden = F.linear(x, weight).relu()
        torch._dynamo.graph_break()
        return hidden, F.conv2d(image, filters, padding=1).relu()

def build():
    shapes = [(256, 512), (256, 512), (1, 64, 16, 16), (128, 64, 3, 3)]
    return Net(), tuple(map(torch.randn, shapes))
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


@pytest.fixture
def regions(net, monkeypatch):
    """A matmul and a convolution, in fp32 and in TF32, each with its largest tiles."""
    monkeypatch.setattr(convolution, "ENOUGH_PROGRAMS", 0)
    monkeypatch.setattr(patch_gemm, "ENOUGH_PROGRAMS", 1)
    longest = {
        region.library.function: region
        for region in sorted(net.capture.library_regions, key=lambda region: len(region.kernels))
    }
    in_tf32 = [replace(r, library=replace(r.library, allows_tf32=True)) for r in longest.values()]
    return [*longest.values(), *(replace(region, habits=Habits()) for region in in_tf32)]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_first_and_the_largest_tile_of_each_kind_fit(net, regions, capability):
    chosen = {}
    for region in regions:
        tiled = [
            choice
            for choice in find_choices(region, capability)
            if choice.rule != "direct-convolution"
        ]
        tiled = [choice for choice in tiled if not choice.plan.library]
        for method in {choice.method for choice in tiled}:
            first, *_ = alike = [choice for choice in tiled if choice.method == method]
            largest = max(alike, key=lambda choice: choice.shared_bytes)
            # An H100 is offered all tiles, also those that its pipeline may not hold.
            for choice in (first,) if capability == 90 else (first, largest):
                step = max(choice.plan.steps, key=lambda step: step.options["num_stages"])
                chosen[f"{method} {choice.config}"] = KernelJob(
                    step, choice.plan.source, wants_resources=True
                )
    environment = replace(net.capture.environment, capability=capability)
    binaries = net.pool.compile([*chosen.values()], environment)
    assert len(chosen) >= 5 and [binary.error for binary in binaries if binary.error] == []
    used = {what: b.resources.shared_bytes for what, b in zip(chosen, binaries, strict=True)}
    assert max(used.values()) <= SHARED_KIB[capability] * 1024, used


def test_an_h100_gets_the_default_tiles_and_a_smaller_gpu_as_many(regions):
    for region in regions:
        rule = convolution if region.library.function == "convolution" else matmul
        default = [choice.plan for choice in rule.apply(region)]
        on_h100, on_l4 = ([choice.plan for choice in find_choices(region, sm)] for sm in (90, 89))
        assert on_h100[: len(default)] == default
        assert len(on_l4) == len(on_h100) and on_l4 != on_h100

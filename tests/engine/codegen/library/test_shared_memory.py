"""Compete's tiles, compiled for GPUs with less shared memory than an H100."""

from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor.proposers.compete import offers
from kernelopt.engine.codegen.library import call_site, convolution, matmul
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
    """A matmul in fp32 and in TF32, and a convolution in TF32, each with its largest tiles."""
    monkeypatch.setattr(convolution, "ENOUGH_PROGRAMS", 0)
    longest = {
        region.library.function: region
        for region in sorted(net.capture.library_regions, key=lambda region: len(region.kernels))
    }
    in_tf32 = [replace(r, library=replace(r.library, allows_tf32=True)) for r in longest.values()]
    return [longest["mm"], *in_tf32]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_first_and_the_largest_tile_of_each_kind_fit(net, regions, capability):
    chosen = {}
    for region in regions:
        tiled = [offer for offer in offers(region, capability) if "tap by" not in offer.kind]
        tiled = [offer for offer in tiled if not offer.plan.library]
        for kind in {offer.kind for offer in tiled}:
            first, *_ = alike = [offer for offer in tiled if offer.kind == kind]
            largest = max(alike, key=lambda offer: offer.shared_bytes)
            # An H100 is offered all tiles, also those that its pipeline may not hold.
            for offer in (first,) if capability == 90 else (first, largest):
                step = max(offer.plan.steps, key=lambda step: step.options["num_stages"])
                chosen[offer.description] = KernelJob(step, offer.plan.source, wants_resources=True)
    environment = replace(net.capture.environment, capability=capability)
    binaries = net.pool.compile([*chosen.values()], environment)
    assert len(chosen) >= 5 and [binary.error for binary in binaries if binary.error] == []
    used = {what: b.resources.shared_bytes for what, b in zip(chosen, binaries, strict=True)}
    assert max(used.values()) <= SHARED_KIB[capability] * 1024, used


def test_an_h100_gets_the_default_tiles_and_a_smaller_gpu_as_many(regions):
    for region in regions:
        kind = convolution if region.library.function == "convolution" else matmul
        default = [offer.plan for offer in kind.offers(call_site.read(region))]
        on_h100, on_l4 = ([offer.plan for offer in offers(region, sm)] for sm in (90, 89))
        assert on_h100[: len(default)] == default
        assert len(on_l4) == len(on_h100) and on_l4 != on_h100

"""A convolution's weight gradient is taken over, and its input's stays with the library."""

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.types import Target
from tests.support.engine import captured

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("weight gradient")]

# The second has no padding, which cuDNN multiplies by an infinity and a CPU's library may not.
# As "valid", it reaches the call as one number for both axes.
MODEL = """
import torch

# On some CPUs, oneDNN's bf16 weight gradient spreads a NaN to taps that never read it.
torch.backends.mkldnn.enabled = False

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 2), bias=False)
        self.body = torch.nn.Conv2d(8, 20, (3, 4), padding="valid", dilation=(1, 2), bias=False)
        self.grouped = torch.nn.Conv2d(20, 4, 2, groups=2, bias=False)

    def forward(self, images):
        return self.grouped(self.body(self.stem(images)))

def build():
    form = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return Net().to(**form), (torch.randn(2, 3, 13, 15).to(**form),)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("net")
    (root / "net.py").write_text(MODEL)
    options = {"mode": "reduce-overhead"}
    with captured(
        root, Target("net", "net.py", factory="build", train=True, compile=options)
    ) as net:
        net.capture = net.capture.with_library_regions()
        yield net


@pytest.fixture(scope="module")
def regions(net):
    """They are by the number of output channels."""
    found = (region for region in net.capture.regions if region.library)
    return {
        r.library.result.shape[0]: r for r in found if library_calls.is_weight_gradient(r.library)
    }


def test_a_grouped_convolution_is_left_alone(regions):
    assert not find_choices(regions[4])


def test_ragged_patches_and_tiles_pass_gates_1_and_2(net, regions):
    choice = find_choices(regions[20])[0]
    config = choice.config | {"block_m": 32, "block_n": 16, "tiles": 2, "block_k": 32}
    verdict = net.try_plan(regions[20], choice.configure(config).plan)
    assert verdict.passed, verdict.reason


def test_the_patched_model_passes_gate_3_with_and_without_an_input_gradient(net, regions):
    winners = [net.winner(regions[n], find_choices(regions[n])[0].plan) for n in (8, 20)]
    verdict = net.stage(winners).check_model()
    assert verdict.passed, verdict.reason

"""The flash-decoding form computes what SDPA does under any mask, and leaves near misses alone."""

import pytest

from tests.runtime.graph.subprocesses import DEVICES, read_results
from tests.support.cli import kernelopt

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("decoding")]

REWRITTEN = (
    *("boolean", "additive", "fp16", "per head", "one for all keys", "ungrouped", "enable_gqa"),
    *("a mutated cache", "dynamic", "dynamic, strided", "other order"),
)
NEAR_MISSES = ("two queries", "training", "dropout", "narrow values", "shared batch")

MODEL = """import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.nn.Buffer(torch.randn(1, 1, 160, 64).bfloat16())
        self.length = torch.nn.Buffer(torch.tensor([140]))

    def forward(self, q):
        self.keys.index_copy_(2, self.length, q[:, :1])
        self.length += 1
        keep = torch.arange(160)[None] < self.length
        bias = torch.where(keep, 0.0, torch.finfo(q.dtype).min).to(q.dtype)
        k = self.keys
        q = sdpa(q, k, k, keep, enable_gqa=True)
        return sdpa(q, k, k, bias, enable_gqa=True)

def build():
    return Net(), torch.randn(1, 4, 1, 64).bfloat16()
"""


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.decoding", request.param)


@pytest.mark.parametrize("case", REWRITTEN)
def test_it_agrees_with_float64(results, case):
    assert results[case] < (2e-3 if case == "fp16" else 1e-5)


@pytest.mark.parametrize(("case", "bound"), [("a finite fill", 5e-3), ("bf16", 2e-2)])
def test_a_fully_masked_row_gives_what_the_baseline_gives(results, case, bound):
    assert results[case] < bound


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_is_left_alone(results, case):
    assert results[case] is None


def test_only_a_visible_nan_shows(results):
    assert results["spoiled heads"] == [False, False, True, True]


@pytest.mark.usefixtures("no_gpu")
def test_under_either_mask_it_passes_the_gates_in_a_model_that_mutates_its_cache(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    flags = ("--library-calls", "compete", "--out", tmp_path / "run")
    _, result = kernelopt("optimize", f"{tmp_path}/net.py:build", *flags)
    [target] = result["targets"]
    sources = {it["source"] for it in target["rewrites"] if it["rule"] == "decoding-attention"}
    assert sources == {"net.py:16", "net.py:17"}, target
    assert [gate["status"] for gate in target["gates"][:3]] == ["passed"] * 3

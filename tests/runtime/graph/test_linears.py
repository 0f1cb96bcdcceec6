"""The rules for linear layers fuse what they may, and leave the rest where it was."""

import pytest

from kernelopt.engine.backends.graph.site import MatchSite
from tests.runtime.graph.subprocesses import DEVICES, read_results
from tests.support.engine import captured_source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("linears")]

BOTH = ["linear", "linear"]
# For each case, these are the layers, norms and activations that torch still runs.
LEFT = {
    "one row, mixed biases": [],
    "few rows, mixed biases": [],
    "many rows, mixed biases": [],
    "many rows, large tiles": [],
    "split-K": [],
    "five layers": [],
    "a block of one row": [],
    "a block in fp32": [],
    "a block of few rows": ["rsqrt"],
    "torch's norm": [],
    "gated gelu": [],
    "gated gelu by hand": [],
    "relu in place": [],
    "a sum of layers": [],
    "a strided input": [],
    "another formula": ["tanh"],
    "a scaled residual": [],
    "a broadcast residual": [],
    "a gate that is used again": ["silu"],
    "a norm that is used again": ["rsqrt"],
    "a norm of another axis": ["rsqrt"],
    "a norm whose source changes": ["rsqrt", "linear"],
    "an input that changes": BOTH,
    "a weight that changes": BOTH,
    "a weight that is made later": BOTH,
    "two streams": BOTH,
    "a strided weight": ["linear"],
    "autocast": BOTH,
    "few rows in fp32": BOTH,
    "training": BOTH,
    "dynamic rows": BOTH,
    "a tangent": ["linear", "relu"],
    "a head": BOTH,
    "relu": [],
    "relu, dynamic rows": [],
    "relu after addmm": [],
    "relu without a bias": ["linear", "relu"],
    "relu before a product": ["linear", "relu"],
    "exact gelu": ["linear", "gelu"],
}

MODEL = """import torch, transformers
from kernelopt.runtime.graph.layers import linears

linears.MIN_WEIGHTS = 0

def build():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)
    return transformers.LlamaForCausalLM(config).bfloat16(), (torch.tensor([[3]]),)
"""


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def results(device):
    return read_results("tests.runtime.graph.linears", device)


@pytest.mark.parametrize("case", LEFT)
def test_it_fuses_what_it_may_and_agrees_with_float64(results, case):
    assert results[case]["left"] == LEFT[case]
    assert results[case]["error"] < 3  # in units of the type's epsilon


def test_a_frozen_layers_residual_keeps_its_gradient(results):
    assert results["a trained residual"] == ["streamed"]


def test_tanh_gelu_is_an_epilogue_only_where_the_library_has_it(results, device):
    assert results["tanh gelu"]["left"] == ([] if device == "cuda" else ["addmm", "tanh"])
    assert results["tanh gelu"]["error"] < 3


def test_a_llama_layer_takes_four_launches_and_passes_gates_1_and_2(tmp_path):
    with captured_source(tmp_path, MODEL) as net:
        matches = [it for it in net.capture.matches if it.rule == "skinny-linear"]
        qkv, _, gated, _, _ = matches  # the last is the head
        for match in (qkv, gated):
            site, [form] = MatchSite(match, net.capture), match.forms
            winner = net.evaluator.prove(site, form)
            assert winner, [trial.verdict for trial in net.evaluator.trials.values()]
            assert net.pool.runner.ask(site.bare_request(form)) is None

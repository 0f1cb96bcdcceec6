"""Reductions that are fused into the matmul before them, as Inductor really writes them."""

import pytest

from kernelopt.engine.codegen.library import matmul_launches
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.protocol import Screen
from kernelopt.engine.gates import correctness, static
from tests.support.engine import captured_source

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("row")]

# Each has its own number of columns, by which its regions are found. No tile is full.
FUSED = {
    10: "torch.addmm(w[0], x, w).softmax(1)",
    40: "F.layer_norm((x @ w) + w[:19], [40], w[1], w[2])",
    100: "(x @ w).logsumexp(1)",
    24: "(x.bfloat16() @ w.bfloat16()).log_softmax(1)",
}
LEFT_ALONE = {
    20: "(x @ w).softmax(0)",
    21: "(x @ w).tanh().sum()",
    60: "F.group_norm(x @ w, 3)",
    130: "(x @ w).softmax(1)",
}
MODEL = """
import torch
import torch.nn.functional as F

CASES = [{cases}]

def build():
    return Net(), (torch.randn(19, 132), *(torch.randn(132, n) / 8 for n in {columns}))

class Net(torch.nn.Module):
    def forward(self, x, *weights):
        return [case(x, w) for case, w in zip(CASES, weights)]
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    cases = FUSED | LEFT_ALONE
    functions = ", ".join(f"lambda x, w: {text}" for text in cases.values())
    source = MODEL.format(cases=functions, columns=list(cases))
    with captured_source(tmp_path_factory.mktemp("net"), source) as net:
        net.capture = net.capture.with_library_regions()
        yield net


def list_reducing(net, columns):
    return [
        (region, choice)
        for region in net.capture.regions
        if region.library and region.library.result.shape[1] == columns
        for choice in find_choices(region)
        if choice.parameters.get("epilogue") == "reduction"
    ]


@pytest.mark.parametrize("columns, parts", [*((n, 1) for n in FUSED), (40, 2), (100, 2)])
def test_every_method_gives_the_baselines_result(net, columns, parts, monkeypatch):
    monkeypatch.setattr(matmul_launches, "MIN_K_PER_SPLIT", 132 // parts)
    smallest = {choice.rule: (region, choice) for region, choice in list_reducing(net, columns)}
    assert smallest.keys() == ({"gemm"} if columns == 24 else {"fp16x3", "fp16x3-on-load"})
    for region, choice in smallest.values():
        assert choice.config["split_k"] == parts
        static.check_plan(region, choice.plan)
        screening = net.pool.runner.ask(Screen(region.id, choice.plan))
        assert correctness.screen(screening) is None, choice.method
        assert screening.differences.get("float32", 0) < 1e-5, choice.method


def test_a_norm_passes_gates_1_and_2(net):
    """A softmax of so few rows saturates in all but one or two, and `rms` is then left to luck."""
    region, choice = list_reducing(net, 40)[0]
    verdict = net.try_plan(region, choice.plan)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("columns", LEFT_ALONE)
def test_what_no_tile_can_reduce_is_left_alone(net, columns):
    assert list_reducing(net, columns) == []

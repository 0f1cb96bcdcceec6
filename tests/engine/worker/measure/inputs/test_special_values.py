"""The integers that a baseline treats apart are found, wherever it compares them."""

import ast

import pytest
import torch
from torch.nn import functional

from kernelopt.engine.worker.measure.inputs import kernel_comparisons, special_values
from kernelopt.engine.worker.measure.inputs.storage import Input
from kernelopt.engine.worker.system import device
from tests.support.engine import captured_source, edited


def table():
    return torch.zeros(50, 4, device=device.current())


def constant(*values):
    return torch.tensor(values, device=device.current())


@pytest.mark.parametrize(
    "call, expected",
    [
        (lambda ids: functional.cross_entropy(table()[:6, :1].expand(6, 50), ids), {-100}),
        (lambda ids: functional.embedding(ids, table(), padding_idx=49), {49}),
        (lambda ids: functional.embedding(ids, table()), set()),
        (lambda ids: ids[1:].int().flip(0) == 50256, {50256}),
        (lambda ids: constant(7) != ids, {7}),
        (lambda ids: torch.isin(ids, constant(11, 12)), {11, 12}),
        (lambda ids: ids >= 0, {-100, -1, 0}),
        (lambda ids: ids.clamp(min=0), {-100, -1, 0}),
        (lambda ids: ids.float() == -7.0, {-7}),
        (lambda ids: constant(30) < ids, {30, 31, 130}),
        (lambda ids: ids % 2 == 1, set()),
        # The lookup would be out of bounds, which on a GPU ends the process's use of CUDA.
        (lambda ids: (ids == 50, ids == 9, functional.embedding(ids, table())), {9}),
    ],
)
def test_from_torch_operations(call, expected):
    it = Input("ids", constant(3, 1, 4, 1, 5, 2))
    special_values.learn_from_call([it], lambda: call(it.shaped()))
    assert (it.special_values, device.is_usable()) == (expected, True)


KERNEL = """
def loss(logits, labels, lengths, ignore_index, N: tl.constexpr):
    here = labels + tl.program_id(0)
    label = tl.load(here).to(tl.int64)
    if label == ignore_index or -1 > label:
        return
    if tl.load(lengths) == 7 or tl.program_id(0) == 3:
        tl.store(logits + label, 0.0)
"""


def test_from_a_kernels_source():
    found = kernel_comparisons.find(ast.parse(KERNEL).body[0], "labels", {"ignore_index": -100})
    assert [each.values for each in found] == [(-100,), (-1, -2)]


MODEL = """import torch

class Net(torch.nn.Module):
    def forward(self, x, labels):
        return torch.where(labels == -77, 0.0, x * labels)

def build():
    return Net(), (torch.randn(8, 40), torch.randint(1, 9, (8, 40)))
"""


def test_gate_2_refuses_a_generated_kernel_that_overlooks_one(tmp_path):
    with captured_source(tmp_path, MODEL) as net:
        region = net.region("where")
        assert net.try_plan(region, region.baseline).passed
        verdict = net.try_plan(region, edited(region.baseline, "-77", "-78"))
    assert (verdict.rule, "on tied inputs" in verdict.reason) == ("rms", True), verdict.reason

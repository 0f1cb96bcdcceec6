"""An unaligned matmul is padded however it is spelled, and an aligned or small one is not."""

import math

import pytest
import torch
from torch.nn.functional import linear

from tests.runtime.graph.differentiating import check

pytestmark = pytest.mark.slow

RULES = ["padded-matmul"]


def draw(rows=(2, 64), inputs=128, outputs=131, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (*rows, inputs), (outputs, inputs), (outputs,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def under_autocast(x, weight, bias):
    with torch.autocast("cpu", torch.bfloat16):
        return linear(x, weight, bias)


def changed_in_place(x, weight, bias):
    y = linear(x, weight, bias)
    y.view(-1)[::3] = 0
    return y


def input_changed_later(x, weight, bias):
    y = linear(x := 2 * x, weight, bias)
    return y, x.add_(1)


def into_a_tensor(x, weight, bias):
    linear(x, weight, bias, out=(y := x.new_zeros(len(x), len(weight))))
    return y


SPELLINGS = {
    "linear": (linear, draw()),
    "autocast": (under_autocast, draw(dtype=torch.float32)),
    "transposed": (lambda x, w, _: x @ w.T, draw()),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w.T.contiguous()), draw(rows=(128,))),
}


@pytest.mark.parametrize("form", ["padded", "padded-backward"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_both_passes_are_right(spelling, form):
    function, (x, weight, bias) = SPELLINGS[spelling]
    inputs = [x, weight, bias.detach() if spelling == "transposed" else bias]
    assert check(RULES, function, inputs, form=int(form != "padded")) == [form]


@pytest.mark.parametrize(
    ("function", "inputs"), [(linear, draw(inputs=133)), (changed_in_place, draw())]
)
def test_the_forward_pass_is_padded_where_the_backward_alone_cannot_be(function, inputs):
    assert check(RULES, function, inputs, form=-1) == ["padded"]


def test_a_frozen_layers_input_may_change_before_the_backward_pass():
    x, weight, bias = draw()
    assert check(RULES, input_changed_later, [x, weight.detach(), bias], form=-1) == ["padded"]


def test_the_zeros_spread_no_infinity():
    x, weight, bias = draw(inputs=133)
    x.data[0, 1, 2], weight.data[-1, -1] = math.inf, -math.inf
    assert check(RULES, linear, [x, weight, bias]) == ["padded"]


@pytest.mark.parametrize("form", [0, 1])
def test_one_graph_serves_every_batch(form):
    weight, bias = map(torch.nn.Parameter, draw()[1:])  # their sizes stay static
    inputs = [draw(rows=rows)[:1] for rows in ((3, 70), (5, 9))]
    applied = check(RULES, lambda x: linear(x, weight, bias), *inputs, form=form, dynamic=True)
    assert len(applied) == 1


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (linear, draw(outputs=136)),
        (linear, draw(rows=(4,))),
        (linear, draw(dtype=torch.float32)),
        (lambda x, w, b: torch.addmm(b, x, w.T, alpha=2), draw(rows=(128,))),
        (lambda x, w, b: torch.addmm(b[None], x, w.T), draw(rows=(128,))),
        (lambda x, w, b: x @ w.T.expand(2, -1, -1) + b, draw()),
        (into_a_tensor, [it.detach() for it in draw(rows=(128,))]),
        (lambda x, w, b: torch.vmap(lambda it: linear(it, w, b))(x), draw(rows=(2, 128))),
    ],
    ids=["aligned", "few rows", "fp32", "scaled", "a matrix as bias", "batched", "out", "vmap"],
)
def test_a_near_miss_is_left_alone(function, inputs):
    assert check(RULES, function, inputs) == []

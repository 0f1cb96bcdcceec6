"""An embedding's gradient is summed over the rows that were looked up, and near misses are not."""

import functools

import pytest
import torch
from torch.nn.functional import embedding, linear

from tests.runtime.graph.differentiating import check

pytestmark = pytest.mark.slow

RULES, ROWS = ["embedding-gradient"], 2048


def draw(shape=(2, 9), rows=ROWS, dtype=torch.bfloat16, index=torch.int64):
    torch.manual_seed(0)
    tokens = torch.tensor([0, 3, 5, rows - 1], dtype=index)[torch.randint(4, shape)]
    return [tokens, torch.randn(rows, 8, dtype=dtype, requires_grad=True)]


def added_to_in_place(tokens, table):
    x = embedding(tokens, table)
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (embedding, draw()),
        (embedding, draw((7,), dtype=torch.float32, index=torch.int32)),
        (functools.partial(embedding, padding_idx=3), draw()),
        (functools.partial(embedding, padding_idx=-1), draw()),
        (lambda tokens, table: linear(embedding(tokens, table), table), draw()),
        (added_to_in_place, draw()),
    ],
    ids=["repeated tokens", "int32", "padding", "padding from the end", "tied", "in place"],
)
def test_the_gradient_is_right(function, inputs):
    assert check(RULES, function, inputs) == ["compact"]


def test_one_graph_serves_any_number_of_tokens():
    def look_up(tokens, table):
        torch._check(table.shape[0] == ROWS)
        return embedding(tokens, table)

    assert check(RULES, look_up, draw(), draw((3, 900)), dynamic=True) == ["compact"]


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (functools.partial(embedding, scale_grad_by_freq=True), draw()),
        (embedding, draw(rows=100)),
        (embedding, draw((2, 600))),
        (lambda tokens, table: embedding(tokens, table.detach()), draw()),
    ],
    ids=["scaled by frequency", "a small table", "many tokens", "frozen"],
)
def test_a_near_miss_is_left_alone(function, inputs):
    assert check(RULES, function, inputs) == []

"""The rules for sorting tokens by expert and collecting their outputs, and their near misses."""

import pytest
import torch
import transformers

from tests.runtime.graph.differentiating import check

pytestmark = pytest.mark.slow

SUM, SORT = ["gathered-sum"], ["narrow-sort"]


def draw_rows(count=48, **options):
    torch.manual_seed(0)
    return [torch.randn(50, 128, **options).bfloat16(), torch.randint(-50, 50, (count,))]


def collect(rows, index):
    return rows[index].view(-1, 8, 128).sum(dim=1)


def collect_changed_rows(rows, index):
    grouped = rows[index].view(-1, 8, 128)
    grouped[:, 0] = 0
    return grouped.sum(1)


def test_a_gathered_sum_is_right_at_every_length():
    calls = ([rows, index.view(-1, 8)] for rows, index in map(draw_rows, (48, 80, 16)))
    applied = check(SUM, lambda rows, index: collect(rows, index.flatten()), *calls, dynamic=None)
    assert applied == ["unrolled"] * 2  # a static graph, and then a dynamic one


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda rows, index: rows[index].view(8, -1, 128).sum(0), draw_rows(64)),
        (lambda rows, index: rows[index].view(-1, 8, 256).sum(1), draw_rows()),
        (lambda rows, index: rows[index].view(-1, 4, 128).sum(1), draw_rows()),
        (lambda rows, index: rows[index].view(-1, 8, 128).sum(1, True), draw_rows()),
        (collect_changed_rows, draw_rows()),
        (collect, draw_rows(requires_grad=True)),
    ],
    ids=["another axis", "joined rows", "few terms", "keepdim", "changed", "training"],
)
def test_another_sum_is_left_alone(function, inputs):
    assert check(SUM, function, inputs) == []


def draw_scores(experts=256):
    torch.manual_seed(0)
    return [torch.randn(2100, experts)]


def choose(scores):
    return scores.topk(2).indices.flatten()


def sort_and_clamp(scores):
    experts, order = torch.sort(torch.topk(scores, 2, dim=-1)[1].view(-1), stable=True)
    return experts.clamp_(max=9), order


def sort_shifted(scores):
    chosen = scores.topk(2).indices
    keys = chosen.flatten()
    chosen += 200
    return keys.sort().values


@pytest.mark.parametrize(
    ("function", "experts"),
    [
        (sort_and_clamp, 256),
        (lambda scores: choose(scores).argsort(stable=True), 256),
        (lambda scores: choose(scores).sort().values, 257),
        (lambda scores: scores.topk(600, 0).indices.flatten().sort().values, 8),
    ],
    ids=["both results", "argsort", "past a byte", "a longer axis"],
)
def test_a_narrow_sort_gives_the_same(function, experts):
    assert check(SORT, function, draw_scores(experts)) == ["narrow"]


@pytest.mark.parametrize(
    "function",
    [
        sort_shifted,
        lambda scores: (choose(scores) * 2).sort().values,
        lambda scores: choose(scores).sort(descending=True).values,
        lambda scores: scores.topk(2).values.flatten().sort().values,
        lambda scores: choose(scores[:9]).sort().values,
    ],
    ids=["shifted", "scaled", "descending", "scores", "few keys"],
)
def test_another_sort_is_left_alone(function):
    assert check(SORT, function, draw_scores()) == []


def test_both_match_transformers_experts():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 8, "num_experts": 16, "vocab_size": 9}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    experts = transformers.Qwen3MoeModel(config).bfloat16().layers[0].mlp.requires_grad_(False)
    assert check(SUM + SORT, experts, [torch.randn(1, 520, 128).bfloat16()]) == [
        "narrow",
        "unrolled",
    ]

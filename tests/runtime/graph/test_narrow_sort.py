"""A sort of a top-k's indices gets narrow keys, and other sorts are left alone."""

import pytest
import torch
import transformers

from tests.runtime.graph.differentiating import check

pytestmark = pytest.mark.slow

SORT = ["narrow-sort"]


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


def sort_before_transposing(scores):
    keys = (scores := scores.clone()).topk(600, 0).indices.flatten()
    return keys.sort().values, scores.t_()


@pytest.mark.parametrize(
    ("function", "experts"),
    [
        (sort_and_clamp, 256),
        (lambda scores: choose(scores).argsort(stable=True), 256),
        (lambda scores: choose(scores).sort().values, 257),
        (lambda scores: scores.topk(600, 0).indices.flatten().sort().values, 8),
        (lambda scores: scores.topk(600, axis=0).indices.flatten().sort().values, 8),
    ],
    ids=["both results", "argsort", "past a byte", "a longer axis", "as NumPy names it"],
)
def test_a_narrow_sort_gives_the_same(function, experts):
    assert check(SORT, function, draw_scores(experts)) == ["narrow"]


@pytest.mark.parametrize(
    "function",
    [
        sort_shifted,
        sort_before_transposing,
        lambda scores: (choose(scores) * 2).sort().values,
        lambda scores: choose(scores).sort(descending=True).values,
        lambda scores: scores.topk(2).values.flatten().sort().values,
        lambda scores: choose(scores[:9]).sort().values,
    ],
    ids=["shifted", "transposed in place", "scaled", "descending", "scores", "few keys"],
)
def test_another_sort_is_left_alone(function):
    assert check(SORT, function, draw_scores()) == []


def test_it_matches_transformers_experts():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 8, "num_experts": 16, "vocab_size": 9}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    experts = transformers.Qwen3MoeModel(config).bfloat16().layers[0].mlp.requires_grad_(False)
    assert check(SORT, experts, [torch.randn(1, 520, 128).bfloat16()]) == ["narrow"]

"""Runs the cases of test_gathered_sum.py in their own process, where Triton can interpret."""

import functools
import math

import torch
import transformers

from tests.runtime.graph.differentiating import try_check
from tests.runtime.graph.subprocesses import print_results

run = functools.partial(try_check, ["gathered-sum"])


def draw(tokens=3, terms=8, width=1100, dtype=torch.bfloat16, **options):
    count = tokens * terms
    rows = torch.randn(count, width, dtype=torch.bfloat16, **options)
    return [rows, torch.randn(count, 1, dtype=dtype), torch.randint(-count, count, (tokens, terms))]


def gather(rows, index):
    return rows[index.flatten()].view(*index.shape, rows.shape[1])


def collect(rows, weights, index):
    return gather(rows * weights, index).sum(dim=1)


def masked(rows, weights, index, fill=0.0):
    is_unused = weights > 0
    return collect(
        rows.masked_fill(is_unused, math.nan).masked_fill(is_unused, fill), weights, index
    )


def changed(rows, weights, index):
    grouped = gather(rows * weights, index)
    grouped[:, 0] = 0
    return grouped.sum(1)


def run_transformers():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 8, "num_experts": 16, "vocab_size": 9}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    experts = transformers.Qwen3MoeModel(config).bfloat16().layers[0].mlp.requires_grad_(False)
    return run(experts, [torch.randn(1, 5, 128).bfloat16()])


def run_cases():
    return {
        "plain": run(collect, draw()),
        "fp32 weights first": run(
            lambda x, w, i: gather(w * x, i).sum(-2), draw(dtype=torch.float32)
        ),
        "strided": run(lambda x, w, i: collect(x[:, ::2], w, i.int()), draw(terms=10)),
        "masked": run(masked, draw()),
        "filled with ones": run(functools.partial(masked, fill=1.0), draw()),
        "transformers": run_transformers(),
        "dynamic": run(collect, draw(), draw(5), draw(2), dynamic=None),
        "another axis": run(lambda x, w, i: gather(x * w, i).sum(0), draw(8)),
        "keepdim": run(lambda x, w, i: gather(x * w, i).sum(1, True), draw()),
        "joined rows": run(lambda x, w, i: (x * w)[i.flatten()].view(1, 8, -1).sum(1), draw()),
        "weighted columns": run(lambda x, w, i: collect(x, x[:1], i), draw()),
        "few terms": run(collect, draw(terms=4)),
        "changed": run(changed, draw()),
        "training": run(collect, draw(requires_grad=True)),
    }


if __name__ == "__main__":
    print_results(run_cases)

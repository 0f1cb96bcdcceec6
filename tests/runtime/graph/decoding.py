"""Runs the cases of test_decoding.py, in a process of their own, where Triton can interpret."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernelopt.runtime.graph.rules.decoding_attention import attend_visible
from tests.runtime.graph.rewriting import Rewritten
from tests.runtime.graph.subprocesses import print_results

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RULES = ["decoding-attention"]
KEYS = 300
LOWEST = torch.finfo(torch.float32).min


def draw(batch=2, heads=4, shared=2, queries=1, keys=KEYS, width=24, **options):
    shapes = (batch, heads, queries, width), *[(batch, shared, keys, width)] * 2
    return [torch.randn(shape, **options) for shape in shapes]


def copied(q, k, v, mask, **options):
    k, v = (it.repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (k, v))
    return sdpa(q, k, v, mask, **options)


def spans(*bounds, keys=KEYS):
    at = torch.arange(keys)
    return torch.stack([(low <= at) & (at < high) for low, high in bounds])[:, None, None]


def added(keep, hidden, dtype=torch.float32):
    return torch.where(keep, 0.0, hidden).to(dtype)


def count_graphs(attend, calls, **options):
    """On a GPU, torch's own choice of a kernel guards on sizes. The rule may add no guard."""
    stock = Rewritten(attend, rules=[], **options)
    for inputs in calls:
        stock(*inputs)
    return len(stock.graphs)


def differs(attend, *calls, **options):
    """Return the largest difference from float64, or None if the rule left the calls alone."""
    graphs = count_graphs(attend, calls, **options) if options else 1
    rewritten, worst = Rewritten(attend, rules=RULES, **options), 0.0
    for inputs in calls:
        exact = attend(*(it.double() if it.is_floating_point() else it.clone() for it in inputs))
        worst = max(worst, (rewritten(*inputs) - exact).abs().nan_to_num(math.inf).max().item())
    assert len(rewritten.graphs) == graphs
    return worst if rewritten.found else None


def step(q, k, v, length):
    k.index_copy_(2, length, q[:, :2])
    return copied(q, k, v, torch.arange(KEYS, device=DEVICE)[None] <= length)


def find_spoiled_heads():
    """The first head of keys has NaN wherever it is masked, and the second in one visible key."""
    (q, k, v), keep = draw(), spans((40, 100), (40, 100)) & (torch.arange(KEYS) != 70)
    k[:, 0], v[:, 0] = (it[:, 0].where(keep[:, 0].mT, math.nan) for it in (k, v))
    k[:, 1, 99, 0] = math.nan
    return Rewritten(copied, rules=RULES)(q, k, v, keep).isnan().any((0, 2, 3))


def differs_with_cudnns_fill(keep):
    """Where False adds only -65504, a fully masked row sees every key."""
    inputs = draw()
    found = attend_visible(*inputs, keep, None, -65504.0)
    return (found - copied(*inputs, added(keep, -65504.0))).abs().max().item()


def differs_from_baseline(keep):
    """What a fully masked row gives depends on the kernel that torch picks."""
    inputs = *draw(width=64, keys=256, dtype=torch.bfloat16), keep[..., :256].contiguous()
    return (Rewritten(copied, rules=RULES)(*inputs) - copied(*inputs)).abs().max().item()


def run_cases():
    empty, half = spans((0, 0), (130, 135)), {"dtype": torch.float16}
    masks = spans((0, 151), (0, 1)), spans((290, 300), (0, 300)), empty, ~spans((4, 280), (1, 299))
    strided = [it.mT.contiguous().mT for it in draw()]
    sizes = ({"batch": 3, "keys": 40}, {"batch": 5, "keys": 2100})
    growing = [[*draw(**it), torch.rand(it["batch"], 1, 1, it["keys"]) < 0.1] for it in sizes]
    on_math_path = [[it.mT.contiguous().mT for it in inputs] for inputs in growing]
    return {
        "boolean": differs(copied, *([*draw(), mask] for mask in masks)),
        "additive": differs(
            copied, *([*draw(), added(empty, it)] for it in (-math.inf, LOWEST, -3))
        ),
        "fp16": differs(copied, [*draw(**half), added(empty, -65504, **half)]),
        "per head": differs(copied, [*draw(), torch.randn(4, 1, KEYS) + added(empty, -math.inf)]),
        "one for all keys": differs(copied, [*draw(), empty.any(-1, keepdim=True)]),
        "ungrouped": differs(lambda *it: sdpa(*it, scale=0.4), [*draw(shared=4), empty]),
        "enable_gqa": differs(lambda *it: sdpa(*it, enable_gqa=True), [*strided, empty]),
        "a mutated cache": differs(step, *([*draw(), torch.tensor([n])] for n in (0, 200))),
        "dynamic": differs(lambda *it: sdpa(*it, enable_gqa=True), *growing, dynamic=True),
        "dynamic, strided": differs(
            lambda *it: sdpa(*it, enable_gqa=True), *on_math_path, dynamic=True
        ),
        "other order": differs(
            lambda q, k, v, m: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), m),
            [*draw(), empty],
        ),
        "two queries": differs(copied, [*draw(queries=2), empty]),
        "training": differs(copied, [*draw(requires_grad=True), empty]),
        "dropout": differs(lambda *it: copied(*it, dropout_p=0.5), [*draw(), empty]),
        "narrow values": differs(lambda q, k, v, m: copied(q, k, v[..., :8], m), [*draw(), empty]),
        "shared batch": differs(lambda q, k, v, m: copied(q, k[:1], v[:1], m), [*draw(), empty]),
        "a finite fill": differs_with_cudnns_fill(empty),
        "bf16": differs_from_baseline(empty),
        "spoiled heads": find_spoiled_heads().tolist(),
    }


if __name__ == "__main__":
    print_results(run_cases)

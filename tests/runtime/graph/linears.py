"""Runs the cases of test_linears.py, in a process of their own, where Triton can interpret."""

import math

import torch
from torch.autograd import forward_ad
from torch.nn.functional import gelu, linear, relu, rms_norm, silu

from kernelopt.runtime.graph.layers import linears
from kernelopt.runtime.graph.nodes import name_of
from kernelopt.runtime.graph.rules import linear_activation
from tests.runtime.graph.differentiating import try_check
from tests.runtime.graph.rewriting import Rewritten
from tests.runtime.graph.subprocesses import print_results

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEPTH, WIDTH = 72, 10
RULES = ("linear-activation", "shared-input", "skinny-linear")
WATCHED = ("linear", "addmm", "rsqrt", "rms_norm", "silu", "gelu", "relu", "tanh")


def draw(rows, *shapes, dtype=torch.bfloat16, depth=DEPTH):
    """Return an input, and for each shape a tensor, or for each number a weight of that width."""
    shapes = [(it, depth) if isinstance(it, int) else it for it in shapes]
    others = (torch.randn(it) / (depth**0.5 if len(it) == 2 else 1) for it in shapes)
    return [it.to(dtype) for it in (torch.randn(1, rows, depth), *others)]


def norm(x, gain, axis=-1):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(axis, keepdim=True) + 0.5)).to(x.dtype)


def gelu_by_hand(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def each(x, *weights):
    return [linear(x, weight) for weight in weights]


def biased(x, q, k, v, q_bias, v_bias):
    return [linear(x, q, q_bias).flatten(), linear(x, k), linear(x, weight=v, bias=v_bias)]


def gated(x, gate, up, bias=None, activation=silu):
    return [activation(linear(x, gate)) * linear(x, up, bias)]


def block(x, gain, gate, up, down):
    return [x + linear(*gated(norm(x, gain), gate, up), down)]


def gate_used_again(x, gate, up):
    first = linear(x, gate)
    return [silu(first) * linear(x, up), first]


def norm_used_again(x, gain, weight):
    normed = norm(x, gain)
    return [linear(normed, weight), normed]


def input_changed(x, q, k):
    first = linear(x := x.clone(), q)
    x.mul_(2)
    return [first, linear(x, k)]


def weight_changed(x, q, k):
    first = linear(x, q)
    k.mul_(2)
    return [first, linear(x, k)]


def source_changed(x, gain, weight):
    normed = norm(x := x.clone(), gain)
    x.add_(1)
    return [linear(normed, weight)]


def weight_made_later(x, q, k):
    return [linear(x, q), linear(x, k * 2)]


def on_two_streams(x, q, k):
    first = linear(x, q)
    with torch.fx.traceback.annotate({"stream": 1}):  # as Dynamo notes torch.cuda.stream
        return [first, linear(x, k)]


def under_autocast(x, q, k):
    with torch.autocast(DEVICE, torch.bfloat16):
        return each(x, q, k)


def with_tangent(x, weight, bias):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(relu(linear(forward_ad.make_dual(x, x), weight, bias)))[1]]


def conv1d(x, weight, bias, activation=relu):
    return [activation(torch.addmm(bias, x.view(-1, DEPTH), weight.t()).view(1, -1, WIDTH))]


def run(function, inputs, **options):
    """Return the watched calls that are left, and the error. The second call has new weights."""
    rewritten, worst = Rewritten(function, rules=RULES, **options), 0.0
    for _ in range(2):
        exact = function(*(it.detach().double() for it in inputs))
        for found, wanted in zip(rewritten(*inputs), exact, strict=True):
            error = (found - wanted).norm() / wanted.norm() / torch.finfo(found.dtype).eps
            worst = max(worst, error.nan_to_num(math.inf).item())
        for tensor in inputs:
            tensor.detach().normal_(0, tensor.std().item())
    [graph] = rewritten.graphs
    return {"left": [it for it in map(name_of, graph.nodes) if it in WATCHED], "error": worst}


def list_cases():
    gain, bias, half = (DEPTH,), (WIDTH,), {"dtype": torch.float16}
    pair, qkv = (WIDTH, WIDTH), (WIDTH, 3, WIDTH, bias, bias)
    mlp = gain, WIDTH, WIDTH, (DEPTH, WIDTH)
    x, weight = draw(3, WIDTH)
    return {
        "one row, mixed biases": (biased, draw(1, *qkv, depth=4200)),
        "few rows, mixed biases": (biased, draw(19, *qkv, depth=1100, **half)),
        "many rows, mixed biases": (biased, draw(150, *qkv)),
        "split-K": (lambda *it: [linear(*it)], draw(40, WIDTH, bias, depth=1100, **half)),
        "five layers": (each, draw(2, *[WIDTH] * 5)),
        "a block of one row": (block, draw(1, *mlp)),
        "a block in fp32": (block, draw(1, *mlp, dtype=torch.float32)),
        "a block of few rows": (block, draw(5, *mlp)),
        "torch's norm": (lambda x, g, w: each(rms_norm(x, gain, g, 0.5), w), draw(1, gain, 4)),
        "gated gelu": (lambda *it: gated(*it, gelu), draw(2, *pair, bias)),
        "gated gelu by hand": (lambda *it: gated(*it, gelu_by_hand), draw(1, *pair, bias, **half)),
        "relu in place": (lambda *it: [relu(linear(*it), inplace=True)], draw(2, WIDTH, bias)),
        "a sum of layers": (lambda x, a, b: [linear(x, a) + linear(-x, b)], draw(1, *pair)),
        "a strided input": (each, [x.mT.contiguous().mT, weight]),
        "another formula": (
            lambda *it: gated(*it, lambda x: gelu_by_hand(x, 0.045)),
            draw(1, *pair, bias),
        ),
        "a scaled residual": (lambda x, w: [x.add(linear(x, w), alpha=2)], draw(1, DEPTH)),
        "a broadcast residual": (lambda x, w, b: [b + linear(x, w)], draw(2, WIDTH, bias)),
        "a gate that is used again": (gate_used_again, draw(1, *pair)),
        "a norm that is used again": (norm_used_again, draw(1, gain, WIDTH)),
        "a norm of another axis": (lambda x, g, w: each(norm(x, g, 1), w), draw(1, gain, 4)),
        "a norm whose source changes": (source_changed, draw(1, gain, WIDTH)),
        "an input that changes": (input_changed, draw(1, *pair)),
        "a weight that changes": (weight_changed, draw(1, *pair)),
        "a weight that is made later": (weight_made_later, draw(1, *pair)),
        "two streams": (on_two_streams, draw(1, *pair)),
        "a strided weight": (each, [x, weight.mT.contiguous().mT]),
        "autocast": (under_autocast, draw(1, *pair, dtype=torch.float32)),
        "few rows in fp32": (each, draw(2, *pair, dtype=torch.float32)),
        "training": (each, [it.requires_grad_() for it in draw(1, *pair)]),
        "a tangent": (with_tangent, draw(1, WIDTH, bias)),
        "a head": (lambda x, a, b: each(linear(x, a)[:, -1], b), draw(70, DEPTH, WIDTH)),
        "relu": (lambda *it: [linear(*it).relu()], draw(70, WIDTH, bias)),
        "relu after addmm": (conv1d, draw(70, WIDTH, bias)),
        "relu without a bias": (lambda *it: [linear(*it).relu()], draw(70, WIDTH)),
        "relu before a product": (lambda *it: [2 * linear(*it).relu()], draw(70, WIDTH, bias)),
        "exact gelu": (lambda *it: [gelu(linear(*it))], draw(70, WIDTH, bias)),
        "tanh gelu": (lambda *it: conv1d(*it, gelu_by_hand), draw(70, WIDTH, bias)),
    }


def run_cases():
    linears.MIN_WEIGHTS = 0
    linear_activation.MIN_OUTPUTS = 65 * WIDTH
    results = {name: run(*case) for name, case in list_cases().items()}
    results["dynamic rows"] = run(each, draw(2, WIDTH, WIDTH), dynamic=True)
    results["relu, dynamic rows"] = run(*list_cases()["relu"], dynamic=True)
    results["many rows, large tiles"] = run(biased, draw(150, 3, 4, 5, (3,), (5,)), form=1)
    inputs = [*draw(1, WIDTH), torch.randn(1, 1, WIDTH).bfloat16().requires_grad_()]
    results["a trained residual"] = try_check(RULES, lambda x, w, r: r + linear(x, w), inputs)
    return results


if __name__ == "__main__":
    print_results(run_cases)

"""Runs the cases of test_residual_norm.py in their own process, where Triton can interpret."""

import functools

import torch
from torch.nn import functional

from kernelopt.runtime.graph.rules import residual_norm
from tests.runtime.graph.differentiating import try_check
from tests.runtime.graph.subprocesses import print_results

WIDTH = 24


def draw(batch=3, trains=True):
    shapes = (batch, 7, WIDTH), (WIDTH, WIDTH), (WIDTH,), (WIDTH,)
    return [torch.randn(shape, requires_grad=trains) for shape in shapes]


def run(function, *calls, mixed=True, **options):
    def under_autocast(x, *weights):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mixed):
            return function(x, *weights)

    return try_check(["residual-norm"], under_autocast, *calls, **options)


def block(x, weight, gain, shift, between=lambda branch: branch, add=lambda x, y: x + y):
    x = add(x, between(functional.linear(x, weight / WIDTH)))
    return x, functional.linear(functional.layer_norm(x, [WIDTH], gain, shift, 1e-3), weight, shift)


def stacked(x, *weights):
    x, first = block(x, *weights, between=lambda branch: functional.dropout(branch, 0.0))
    return first, *block(x, *weights, add=lambda x, y: y + x)


def penalize_gradient(x, *weights):
    [gradient] = torch.autograd.grad(block(x, *weights)[1].square().sum(), x, create_graph=True)
    return gradient.square().sum()


def run_cases():
    residual_norm.MIN_VALUES, residual_norm.PROGRAMS, residual_norm.TILE = 1, 2, 128
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        twice = run(penalize_gradient, draw(), dynamic=None)
    return {
        "second derivative": twice,
        "scale first": run(functools.partial(block, add=lambda x, y: x.add(2, y)), draw()),
        "plain": run(block, draw()),
        "stacked": run(stacked, draw()),
        "dynamic": run(block, draw(), draw(5), draw(2), dynamic=None),
        "fp32": run(block, draw(), mixed=False),
        "inference": run(block, draw(trains=False)),
        "scaled branch": run(functools.partial(block, between=lambda it: it * 2), draw()),
        "scaled sum": run(functools.partial(block, add=lambda x, y: x.add(y, alpha=2)), draw()),
        "broadcast": run(functools.partial(block, add=lambda x, y: x[:1] + y), draw()),
        "no shift": run(lambda x, w, gain, b: block(x + b, w, gain, None), draw()),
    }


if __name__ == "__main__":
    print_results(run_cases)

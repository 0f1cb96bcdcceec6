"""Ordinary layers, at sizes for which Inductor holds a row whole, loops over it, or splits it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import bfloat16, float32
from torch.utils._pytree import tree_leaves

SHAPES = {
    "short": (6, 203),
    "whole": (6, 128),  # needs no padding
    "medium": (5, 2048),
    "long": (5, 4099),
    "split": (2, 8203),
    "image": (2, 8, 20, 18),
}


def activations(x):
    functions = (F.relu, F.gelu, F.silu, F.mish, F.elu, F.hardswish, F.softplus, F.leaky_relu)
    others = F.gelu(x, approximate="tanh"), x.sigmoid(), x.tanh(), x.clamp(-1, 1)
    return *(function(x) for function in functions), *others


def masked_softmax(x):
    is_future = torch.arange(x.shape[-1]) > 100 * torch.arange(len(x)).unsqueeze(1)
    return (x * 0.125).masked_fill(is_future, float("-inf")).softmax(-1)


def cross_entropy(x):
    """Its first kernel stores each row's maximum, so how that treats NaN can be seen."""
    return F.cross_entropy(x, torch.arange(len(x)), reduction="sum")


def statistics(x):
    """Beside a softmax, torch 2.16 accumulates the other reductions in another way."""
    return x.log_softmax(-1), x.sum(-1), x.detach().amin(-1), x.argmax(-1)


def weight(x):
    return x[0].detach()


# Each with the shapes that it is compiled for.
LAYERS = {
    "softmax": (lambda x: x.softmax(-1), "short medium long split"),
    "masked_softmax": (masked_softmax, "short long"),
    "log_softmax": (lambda x: x.log_softmax(-1), "short long"),
    "channel_softmax": (lambda x: x.softmax(1), "image"),
    "cross_entropy": (cross_entropy, "short whole long"),
    "statistics": (statistics, "long"),
    "logsumexp": (lambda x: x.logsumexp(-1), "long"),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:], weight(x)), "short long split"),
    "rms_norm": (lambda x: F.rms_norm(x, x.shape[1:], weight(x), 1e-6), "long"),
    "group_norm": (lambda x: F.silu(F.group_norm(x, 2)), "image"),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True).relu(), "image"),
    "mean": (lambda x: x.mean(-1), "split"),
    "extremes": (lambda x: (x.detach().amax(-1), x.detach().argmin(-1), x.var(-1)), "long"),
    "cumsum": (lambda x: x.cumsum(-1), "long"),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), "image"),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1), "image"),
    "activations": (activations, "image"),
}


@dataclass(frozen=True)
class Case:
    layer: Callable
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool

    def run(self, x):
        """Return the layer's outputs and, in training, its input's gradient."""
        x = x.detach().requires_grad_(self.trains)
        outputs = tree_leaves(self.layer(x))
        if not self.trains:
            return outputs
        losses = [y for y in outputs if y.requires_grad]
        gradients = torch.autograd.grad(losses, x, [y.detach().abs() for y in losses])
        return [*(y.detach() for y in outputs), *gradients]


def _cases():
    sized = [(name, layer, s) for name, (layer, sizes) in LAYERS.items() for s in sizes.split()]
    for number, (name, layer, size) in enumerate(sized):
        one, other = (float32, bfloat16) if number % 2 else (bfloat16, float32)
        yield f"{name}-{size}-forward", Case(layer, SHAPES[size], one, trains=False)
        yield f"{name}-{size}-backward", Case(layer, SHAPES[size], other, trains=True)


CASES = dict(_cases())

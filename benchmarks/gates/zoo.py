"""Ordinary operations at ragged sizes, side by side in one model: real kernels for the gates."""

import torch
import torch.nn.functional as F
from torch import nn


def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def batch_norm_relu(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


# Each with the shapes of its arguments. No two share a size, so that Inductor fuses none.
OPERATIONS = (
    (lambda x: x.softmax(-1), (301, 777)),
    (lambda x: x.log_softmax(-1), (67, 20011)),
    (lambda x, w, b: F.layer_norm(x, w.shape, w, b), (515, 3001), (3001,), (3001,)),
    (rms_norm, (1027, 640), (640,)),
    (lambda x, w, b: F.group_norm(x, 4, w, b), (9, 24, 29, 31), (24,), (24,)),
    (batch_norm_relu, (7, 150, 23, 19), (150,), (150,)),
    (lambda x, b: F.gelu(x + b), (1033, 509), (509,)),
    (lambda x, y: F.silu(x) * y.t(), (613, 419), (419, 613)),
    (lambda x: F.max_pool2d(x, 3, 2, 1), (5, 11, 83, 77)),
    (lambda x: F.avg_pool2d(x, 7, 5), (3, 13, 121, 113)),
    (lambda x: x.sum(1), (19, 1201, 53)),
    (lambda x: x.argmax(-1), (1511, 1301)),
    (lambda x: x.cumsum(-1), (2003, 203)),
    (lambda x, y: (x - y).square().mean(), (1009, 1013), (1009, 1013)),
)


class Zoo(nn.Module):
    def forward(self, *arguments):
        return [op(*own) for (op, *_), own in zip(OPERATIONS, arguments, strict=True)]


def zoo(dtype):
    inputs = [[torch.randn(shape, dtype=dtype) for shape in shapes] for _, *shapes in OPERATIONS]
    return Zoo(), tuple(inputs)


def float32():
    return zoo(torch.float32)


def float16():
    return zoo(torch.float16)


def bfloat16():
    return zoo(torch.bfloat16)


def gigabyte():
    return nn.LayerNorm(8192), (torch.randn(32768, 8192),)

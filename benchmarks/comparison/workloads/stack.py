"""A stack of equal layers, so that one more of them is a slowdown of known size."""

import torch
from torch import nn

DEPTH = 33


class Stack(nn.Module):
    def __init__(self, width, depth=DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = nn.functional.layer_norm(x + layer(x).relu(), x.shape[-1:], eps=1e-5)
        return x


def build():
    return Stack(2048).bfloat16(), (torch.randn(8192, 2048).bfloat16(),)


def build_shallow():
    return Stack(2048, 4).bfloat16(), (torch.randn(16384, 2048).bfloat16(),)


def build_launch_bound():
    return Stack(256, 4).bfloat16(), (torch.randn(16, 256).bfloat16(),)


def build_small():
    return Stack(8), (torch.randn(4, 8),)

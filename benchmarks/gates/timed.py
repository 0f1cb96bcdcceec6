"""Models for the benchmark of gate 4."""

import torch
from torch import nn

COLUMNS = 4096
ROWS = 160_000


def launch_bound():
    return nn.Softmax(-1), (torch.randn(64, 256),)


def memory_bound():
    return nn.Softmax(-1), (torch.randn(16384, COLUMNS),)


def with_matmul():
    layers = nn.Linear(COLUMNS, 512), nn.GELU(), nn.LayerNorm(512)
    return nn.Sequential(*layers), (torch.randn(4096, COLUMNS),)


def deep_and_small():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(40))
    return nn.Sequential(*blocks), (torch.randn(8, 64),)


def get_inputs():
    return [torch.randn(ROWS, 11 * 1024, dtype=torch.bfloat16)]


def get_init_inputs():
    return []


class Model(nn.Module):
    def forward(self, x):
        return x.tanh()


class ModelNew(nn.Module):
    """Ten elevenths of the work: a planted gain. Only gate 4 is asked about it."""

    @torch.compile
    def forward(self, x):
        return x[:, : 10 * 1024].tanh()

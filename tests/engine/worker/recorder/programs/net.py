"""The models of the scripts beside this file."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).relu().square().mean()


class Gate(nn.Module):
    def forward(self, x):
        return x.tanh()


class Experts(nn.Module):
    def forward(self, x):
        (rows,) = torch.where(x[:, 0] > 0)
        return x.index_add(0, rows, nn.functional.silu(x[rows]))

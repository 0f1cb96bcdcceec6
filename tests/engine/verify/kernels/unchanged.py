"""A candidate that is the reference itself."""

from torch import nn


class SameMatmul(nn.Module):
    def forward(self, x, y):
        return x @ y

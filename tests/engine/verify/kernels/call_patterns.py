"""Models whose inputs, outputs or buffers could hide a fault, each with a candidate that has it."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Batch:
    x: torch.Tensor


class InsideADataclass(nn.Module):
    wrong = False

    @staticmethod
    def inputs():
        return [Batch(torch.rand(32, 64))]

    def forward(self, batch):
        return batch.x.clone() if self.wrong else batch.x.abs()


class APlainNumber(nn.Module):
    wrong = False

    @staticmethod
    def inputs():
        return [torch.randn(32, 64)]

    def forward(self, x):
        return x * 2, -1 if self.wrong else len(x)


class AConstantBuffer(APlainNumber):
    def __init__(self):
        super().__init__()
        ones = torch.ones(32, 64)
        self.register_buffer("mask", ones.triu() if self.wrong else ones.tril())

    def forward(self, x):
        return x * self.mask


class ABlankMask(APlainNumber):
    @staticmethod
    def inputs():
        return [torch.randn(32, 64), torch.zeros(32, 64, dtype=torch.bool)]

    def forward(self, x, mask):
        return x.clone() if self.wrong else x.masked_fill(mask, 0)


class TokensWithoutPadding(APlainNumber):
    @staticmethod
    def inputs():
        return [torch.randn(32, 64), torch.randint(1, 100, (32, 64))]

    def forward(self, x, tokens):
        return x.clone() if self.wrong else x * (tokens != 0)


class ALimitedDomain(APlainNumber):
    @staticmethod
    def inputs():
        return [torch.rand(32, 64) / 4]

    def forward(self, x):
        if not torch.compiler.is_compiling() and (x < 0).any():
            raise ValueError("negative")
        return x * (3 if self.wrong else 2)

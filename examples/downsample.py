"""Shrinks video clips before a backbone sees them: a wide average, then a channel mixer."""

import torch
from torch import nn

CHANNELS = 16
WINDOW = 7


class Model(nn.Module):
    def __init__(self, channels, window):
        super().__init__()
        self.pool = nn.AvgPool2d(window)
        self.mix = nn.Linear(channels, channels)

    def forward(self, frames):
        pooled = self.pool(frames)
        return self.mix(pooled.flatten(2).transpose(1, 2))


def get_init_inputs():
    return [CHANNELS, WINDOW]


def get_inputs():
    # Without a GPU the kernels run in an interpreter, so the frames have to be tiny.
    batch, side = (16, 1022) if torch.cuda.is_available() else (2, 21)
    return [torch.rand(batch, CHANNELS, side, side)]

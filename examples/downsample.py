"""The stem of a video model: halves a clip in time and space, then mixes its channels."""

import torch
from torch import nn

CHANNELS = 16


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pool = nn.MaxPool3d(kernel_size=3, stride=2, padding=1)
        self.mix = nn.Conv3d(channels, channels, kernel_size=1, bias=False)

    def forward(self, clips):
        return self.mix(self.pool(clips))


def get_init_inputs():
    return [CHANNELS]


def get_inputs():
    # Without a GPU the kernels run in an interpreter, so the clips have to be tiny.
    batch, frames, side = (16, 64, 112) if torch.cuda.is_available() else (2, 4, 8)
    return [torch.randn(batch, CHANNELS, frames, side, side)]

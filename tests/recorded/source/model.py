import torch
from torch import nn


class Model(nn.Module):
    """Shrinks frames with a wide average."""

    def __init__(self):
        super().__init__()
        self.pool = nn.AvgPool2d(9)

    def forward(self, frames):
        return self.pool(frames)


def get_inputs():
    return [torch.rand(16, 16, 1024, 1024)]


def get_init_inputs():
    return []

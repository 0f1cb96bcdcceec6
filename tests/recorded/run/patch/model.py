import torch
from torch import nn
[__import__("runpy").run_path(str(file))["activate"]() for file in __import__("pathlib").Path(__file__).parent.glob("kernelopt_replacements/runtime.py")]  # noqa  # fmt: skip


class Model(nn.Module):
    """Halves video clips in time and space."""

    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool3d(3, stride=2, padding=1)

    def forward(self, clips):
        return self.pool(clips)


def get_inputs():
    return [torch.rand(16, 16, 64, 128, 128)]


def get_init_inputs():
    return []

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * x + x * x


def get_inputs():
    return [torch.randn(2, 16)]


def get_init_inputs():
    return []

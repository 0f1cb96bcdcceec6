import torch

import pretend_gpu


class Net(torch.nn.Module):
    def forward(self, x, weight):
        return (x @ weight).relu()


def build():
    return Net(), (torch.randn(32, 8), torch.randn(8, 32))

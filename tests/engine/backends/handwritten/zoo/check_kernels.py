"""A user's own tests, which pytest runs as a recorded command."""

import kernels
import pytest
import torch


@pytest.mark.parametrize("n_cols", [130, 130, 20])
def test_softmax(n_cols):
    x = torch.randn(2, n_cols)
    torch.testing.assert_close(kernels.softmax(x.t()), x.softmax(1))


def test_the_others():
    kernels.row_sums(torch.rand(1, 130))  # gate 2 can refuse a lone sum that cancels
    for factor in (2.0, 3.0):
        kernels.scale_(torch.randn(128), factor)
    kernels.Square.apply(torch.randn(2, 600, requires_grad=True)).sum().backward()
    kernels.note(torch.randn(4))


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return (x * self.weight).tanh()


def test_compiled():
    torch.compile(Gate(), fullgraph=True)(torch.randn(4, 8)).sum().backward()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

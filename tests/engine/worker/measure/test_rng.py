import pytest
import torch
from torch.nn import functional

from kernelopt.engine.worker.measure.rng import RandomTape, Unrepeatable

DRAWING = {
    "dropout on a CPU": lambda x: functional.dropout(x, 0.3),
    "dropout as on a GPU": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
    "noise": lambda x: x * torch.randn_like(x),
}


def with_gradient(function, x):
    output = function(x.requires_grad_())
    return torch.cat([output, *torch.autograd.grad(output.sum(), x)]).double()


@pytest.mark.parametrize("name", DRAWING)
def test_float64_gets_the_same_draws_forward_and_backward(name):
    x, draws = torch.randn(1, 2, 8, 8), RandomTape()
    with draws.record():
        first = with_gradient(DRAWING[name], x.clone())
    with draws.replay():
        second = with_gradient(DRAWING[name], x.double())
    assert 0 < (first - second).abs().max() < 1e-4


def test_a_draw_that_cannot_be_repeated_is_an_error_and_never_a_looser_bound():
    with pytest.raises(Unrepeatable), RandomTape().record():
        functional.rrelu(torch.randn(8), training=True)

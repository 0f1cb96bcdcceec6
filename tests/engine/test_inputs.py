import pytest
import torch

from kernelopt.engine.worker import device, inputs

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def drawn(tensor, distribution, seed=0):
    it = inputs.Input("x", tensor.to(device.current()))
    inputs.draw([it], distribution, seed)
    return it.shaped()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ramp_steps_up_at_every_place_in_some_row(dtype):
    [ramped] = [each for each in inputs.HARD if each.name == "ramped"]
    rows = drawn(torch.zeros(2000, 20011, dtype=dtype), ramped)
    assert (rows[:, 1:] > rows[:, :-1]).any(0).all()


@pytest.mark.parametrize("distribution", inputs.HARD, ids=lambda each: each.name)
def test_a_draw_depends_on_its_seed_alone_and_keeps_indices_valid(distribution):
    values = torch.rand(50, 70)
    first, again = (drawn(values, distribution, seed=7) for _ in range(2))
    torch.testing.assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    indices = drawn(torch.stack([torch.arange(50) % 3, torch.arange(50)], 1), distribution)
    assert indices.min() >= 0 and indices[:, 0].max() < 3 and indices[:, 1].max() < 50

import pytest
import torch

from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import Input, infer_role
from kernelopt.engine.worker.system import device

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def drawn(tensor, distribution, seed=0, role=None):
    it = Input("x", tensor.to(device.current()), role or infer_role(tensor))
    draw.draw([it], distribution, seed)
    return it.shaped()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_ramp_steps_up_at_every_place_in_some_row(dtype):
    [ramped] = [each for each in draw.HARD if each.name == "ramped"]
    rows = drawn(torch.zeros(2000, 20011, dtype=dtype), ramped)
    assert (rows[:, 1:] > rows[:, :-1]).any(0).all()


@pytest.mark.parametrize("distribution", draw.HARD, ids=lambda each: each.name)
def test_a_draw_depends_on_its_seed_alone_and_keeps_indices_valid(distribution):
    values = torch.rand(50, 70)
    first, again = (drawn(values, distribution, seed=7) for _ in range(2))
    torch.testing.assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    indices = drawn(torch.stack([torch.arange(50) % 3, torch.arange(50)], 1), distribution)
    assert indices.min() >= 0 and indices[:, 0].max() < 3 and indices[:, 1].max() < 50


@pytest.mark.parametrize("distribution", draw.HARD, ids=lambda each: each.name)
@pytest.mark.parametrize("offsets", [[0, 5, 5, 12, 16], [[2, 3, 9], [0, 4, 6]], [0, 4, 8, 12]])
def test_offsets_stay_in_order_and_bounded_ones_keep_their_segments(distribution, offsets):
    offsets = torch.tensor(offsets, dtype=torch.int32)
    free = drawn(offsets, distribution, seed=3).cpu()
    assert torch.equal(free[..., -1], offsets[..., -1])
    assert (free.diff() >= 0).all() and (free >= 0).all()
    bounded = drawn(offsets, distribution, seed=3, role="bounded offsets").cpu()
    assert torch.equal(bounded[..., [0, -1]], offsets[..., [0, -1]])
    assert torch.equal(bounded.diff().sort().values, offsets.diff().sort().values)


@pytest.mark.parametrize("distribution", draw.HARD, ids=lambda each: each.name)
def test_no_length_grows_past_the_next_start(distribution):
    recorded = [torch.tensor(each, device=device.current()) for each in ([0, 3, 12], [3, 9, 2])]
    both = [Input("x", tensor, infer_role(tensor)) for tensor in recorded]
    draw.draw(both, distribution, 0)
    starts, lengths = (it.values for it in both)
    assert torch.equal(starts, recorded[0]) and ((lengths == recorded[1]) | (lengths == 0)).all()


@pytest.mark.parametrize(
    "recorded, masked, kept",
    [
        (torch.zeros(6, 40, dtype=torch.bool), False, True),
        (torch.ones(6, 40, dtype=torch.int64), 0, 1),
        (torch.ones(6, 40).tril(), 0.0, 1.0),
        (torch.full((6, 40), -1e9).triu(1), -1e9, 0.0),
        (torch.full((6, 40), -torch.inf).triu(1), -torch.inf, 0.0),
    ],
)
@pytest.mark.parametrize("sets", [draw.HARD, draw.WHOLE_MODEL], ids=["gate 2", "gate 3"])
def test_a_mask_gets_a_fully_masked_row_and_a_fully_kept_one(recorded, masked, kept, sets):
    rows = torch.cat([drawn(recorded, each) for each in sets if each.degenerate])
    assert set(rows.unique().tolist()) == {masked, kept}
    assert (rows == masked).all(1).any() and (rows == kept).all(1).any()

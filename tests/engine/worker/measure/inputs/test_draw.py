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


def sum_exponentials(scores, axis, tile):
    """This online softmax gives NaN wherever its first tile is all -inf."""
    peak, total = torch.tensor(-torch.inf), 0.0
    for part in scores.movedim(axis, -1).split(tile, -1):
        higher = torch.maximum(peak, part.amax(-1))
        total = total * (peak - higher).exp() + (part - higher[..., None]).exp().sum(-1)
        peak = higher
    return total


def shows_masked_first_tile(recorded, score, axis, seed):
    """Tell whether any set parts a whole row from tiles that leave out only its last element."""
    inputs = [Input("x", it.to(device.current()), "input") for it in recorded]
    for distribution in draw.HARD:
        draw.draw(inputs, distribution, seed)
        scores = score(*(it.shaped() for it in inputs))
        length = scores.shape[axis]
        whole, tiled = (sum_exponentials(scores, axis, tile) for tile in (length, length - 1))
        if (whole.isfinite() & tiled.isnan()).any():
            return True
    return False


@pytest.mark.parametrize(
    "shape, axis", [((64,), 0), ((1, 64), 1), ((8, 65), 1), ((40, 8), 0), ((2, 40, 3, 5), 1)]
)
def test_every_seed_masks_a_first_tile_of_any_size_along_any_axis(shape, axis):
    recorded = [torch.randn(shape)]
    assert all(shows_masked_first_tile(recorded, torch.clone, axis, seed) for seed in range(20))


KEPT = torch.ones(6, 40, dtype=torch.bool)


@pytest.mark.parametrize(
    "other, score",
    [
        (torch.linspace(0, 1, 40), torch.add),
        (torch.linspace(0, 1, 240).view(6, 40), torch.add),
        (KEPT, lambda x, mask: x.masked_fill(mask, -torch.inf)),
        (KEPT, lambda x, mask: x.masked_fill(~mask, -torch.inf)),
        (KEPT[0].clone().expand(6, 40), lambda x, mask: x.masked_fill(~mask, -torch.inf)),
        (torch.full((6, 40), -torch.inf).triu(1), lambda x, mask: x.tanh() + mask),
    ],
    ids=["bias", "residual", "hiding mask", "keeping mask", "expanded mask", "capped scores"],
)
def test_another_input_does_not_hide_a_masked_first_tile(other, score):
    recorded = [torch.randn(6, 40), other]
    assert all(shows_masked_first_tile(recorded, score, 1, seed) for seed in range(20))


@pytest.mark.parametrize("length", [1, 2, 8])
def test_every_seed_leaves_a_positive_infinity_in_a_short_input(length):
    [infinite] = [each for each in draw.HARD if each.name == "infinite"]
    assert all(drawn(torch.randn(length), infinite, seed).isposinf().any() for seed in range(100))


@pytest.mark.parametrize("distribution", draw.HARD, ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_an_empty_slice_of_a_tensor_can_be_drawn(distribution, dtype):
    whole = torch.randn(4, 6, device=device.current()).to(dtype)
    assert drawn(whole[:, :0], distribution).shape == (4, 0)

"""The banded masks, on which an agent's kernel must read the spans of its tiles correctly."""

from types import SimpleNamespace

import pytest
import torch

from kernelopt.engine.worker.graph.attention import BANDED, show_band


def draw_bands(*shape):
    masks = torch.empty(len(BANDED), *shape, dtype=torch.bool)
    for turn, mask in enumerate(masks):
        show_band(SimpleNamespace(kind="keep"), mask, turn)
    return masks


@pytest.mark.parametrize("tile", [32, 64])
@pytest.mark.parametrize("keys", [256, 384, 512, 1024, 4096])
def test_each_end_of_a_span_is_odd_and_even(keys, tile):
    """A kernel with tiles twice as wide may round either kind in the wrong direction."""
    tiles = draw_bands(1, keys).view(len(BANDED), -1, tile)
    for span in (tiles.any(-1), tiles.all(-1)):
        for end in (0, -1):
            assert {int(row.nonzero()[end]) % 2 for row in span if row.any()} == {0, 1}


def test_the_next_sample_and_the_next_head_have_another_band():
    masks = draw_bands(3, 4, 8, 256)
    for axis in (1, 2):
        assert masks.diff(dim=axis).any(-1).all()


@pytest.mark.parametrize("keys", [1, 5, 96, 130])
def test_every_query_sees_a_key(keys):
    assert draw_bands(2, 1, 7, keys).any(-1).all()

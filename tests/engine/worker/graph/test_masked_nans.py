"""A masked NaN need not spread, one that is attended to must show, and no other may appear."""

import math
from types import SimpleNamespace

import pytest
import torch

from kernelopt.engine.worker.graph.attention import excuse_masked
from kernelopt.runtime.graph.attention.heads import Heads
from kernelopt.runtime.graph.attention.masks import Mask

CAUSAL = SimpleNamespace(
    query="q", key=Heads("k"), value=Heads("v"), masks=[Mask("m", None, "keep")], is_causal=False
)


def spoil(*rows):
    """Return two heads of four rows, with NaN in those of the first head."""
    tensor = torch.ones(1, 2, 4, 2)
    tensor[0, 0, list(rows)] = math.nan
    return tensor


def is_accepted(spoiled, baseline, candidate, name="output"):
    values = {it: spoil(2) if it == spoiled else spoil() for it in "qkv"}
    values["m"] = torch.ones(4, 4, dtype=torch.bool).tril()
    found = excuse_masked(CAUSAL, values, {name: baseline}, {name: candidate})[name]
    return torch.equal(found.isnan(), baseline.isnan())


@pytest.mark.parametrize("spoiled", "kv")
def test_only_rows_that_do_not_attend_to_it_may_lose_it(spoiled):
    assert is_accepted(spoiled, spoil(0, 1, 2, 3), spoil(2, 3))
    assert not is_accepted(spoiled, spoil(0, 1, 2, 3), spoil(3))
    assert not is_accepted(spoiled, spoil(2, 3), spoil(1, 2, 3))


def test_a_querys_own_must_show():
    assert not is_accepted("q", spoil(2), spoil())


def test_a_head_without_one_is_compared_as_ever():
    assert not is_accepted("k", spoil(0).flip(1), spoil())


def test_a_gradient_must_show_it_somewhere():
    assert is_accepted("k", spoil(0, 1, 2, 3), spoil(2), "output.gradient.k")
    assert not is_accepted("k", spoil(0, 1, 2, 3), spoil(), "output.gradient.k")

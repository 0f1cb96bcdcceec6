"""A fully masked row must be the baseline's, even where another result is closer to float64."""

import itertools
import math

import pytest
import torch

from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.graph.attention import check_masked_rows

q, k, v = torch.randn(3, 2, 2, 40, 16, generator=torch.Generator().manual_seed(0))
CONVENTIONS = {
    "zeros": torch.zeros_like(v),
    "mean": v.mean(2, keepdim=True).expand_as(v),
    "unmasked": (q @ k.mT / 4).softmax(-1) @ v,
    "NaN": torch.full_like(v, math.nan),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_another_rounding_passes(name):
    baseline = CONVENTIONS[name]
    found = check_masked_rows({"output": baseline}, {"output": baseline.bfloat16().float()})
    torch.testing.assert_close(found["output"], baseline, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("names", [*itertools.permutations(CONVENTIONS, 2)], ids=" as ".join)
def test_another_convention_is_refused(names):
    with pytest.raises(ViolationError) as raised:
        check_masked_rows(*({"output": CONVENTIONS[name].clone()} for name in names))
    assert raised.value.violation.rule == "masked-row"

"""What a candidate may give where an output holds NaN and infinities."""

from math import inf, nan

import pytest
import torch

from kernelopt.engine.worker.measure.compare import compare


def count_mismatches(baseline, candidate, reference):
    return compare("output", baseline, candidate, reference, slack=1.0).mismatches


def test_a_kernel_that_rounds_less_need_not_repeat_the_baselines_nan():
    x, mean = torch.tensor([1.001, 0.999, 2.0]), 1.0

    def normalize(values):
        return ((values - mean) * inf).relu()

    baseline, candidate = normalize(x.bfloat16()), normalize(x).bfloat16()
    assert baseline.isnan().sum() == 2
    assert count_mismatches(baseline, candidate, normalize(x.double())) == 0


@pytest.mark.parametrize(
    "baseline, candidate, reference",
    [
        (nan, 0.0, nan),  # it swallows a real NaN
        (nan, -inf, inf),
        (nan, inf, 0.0),
        (nan, 0.0, inf),
        (inf, 2.0, 2.0),  # a loss scaler waits for this overflow
        (0.0, nan, nan),
    ],
)
def test_any_other_difference_is_a_mismatch(baseline, candidate, reference):
    b, c, r = (torch.tensor([1.0, value]) for value in (baseline, candidate, reference))
    assert count_mismatches(b, c, r.double()) == 1


def test_a_shared_nan_is_no_outlier_where_the_candidate_is_exact():
    baseline, exact = torch.tensor([nan, 1 + 2.0**-23]), torch.tensor([nan, 1.0])
    assert not compare("output", baseline, exact, exact.double(), slack=1.0).errors.has_outlier


@pytest.mark.parametrize("finite", [1, 768])
@pytest.mark.parametrize("error, is_outlier", [(2.0**-7, False), (0.0155, False), (0.0165, True)])
def test_an_elements_bound_is_the_same_however_few_in_its_row_are_finite(finite, error, is_outlier):
    """The baseline is 0.1% off but for one lucky row, so the bound there is 4 times 4 times that.

    The smallest error is one step of bf16, which an fp32 gradient carries under autocast.
    """
    exact = torch.full((512, 768), 32.0)
    exact[:, finite:] = -inf
    baseline = exact * 1.001
    baseline[7] = exact[7]
    candidate = baseline.clone()
    candidate[7, 0] *= 1 + error
    errors = compare("gradient", baseline, candidate, exact.double(), slack=1.0).errors
    assert errors.has_outlier == is_outlier

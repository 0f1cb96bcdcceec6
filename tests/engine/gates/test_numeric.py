"""Properties of the numeric rule, through the worker's measurements and the engine's judgement."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelopt.engine.core.measurements import CaseEvidence, Examination
from kernelopt.engine.gates import numeric
from kernelopt.engine.worker.measure import compare
from tests.support.properties import examples

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@st.composite
def results(draw):
    """A float64 result of any shape, scale and layout."""
    shape = draw(st.lists(st.integers(3, 40), min_size=2, max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (values * 10.0 ** draw(st.integers(-3, 3))).permute(
        draw(st.permutations(range(len(shape))))
    )


def noisy(reference, dtype, seed):
    """As a correct kernel would give it: an ulp or so of fp32 error, then one rounding."""
    noise = torch.randn(reference.shape, generator=torch.Generator().manual_seed(seed))
    return torch.empty_like(reference, dtype=dtype).copy_(
        reference * (1 + 2.0**-24 * noise.double())
    )


def verdict(baseline, candidate, reference, gate="correctness", **options):
    comparison = compare.compare("output", baseline, candidate, reference, slack=1)
    examination = Examination((CaseEvidence("drawn inputs", 1, (comparison,)),))
    return numeric.judge(gate, examination, informative_cases=1, **options)


@examples(60)
@given(results(), DTYPES)
def test_another_correct_rounding_passes(reference, dtype):
    baseline, candidate = noisy(reference, dtype, 1), noisy(reference, dtype, 2)
    assert verdict(baseline, candidate, reference, rounds_once=True).passed


@examples(60)
@given(results(), DTYPES)
def test_zeros_never_pass_however_small_the_result(reference, dtype):
    baseline = noisy(reference, dtype, 1)
    assert verdict(baseline, torch.zeros_like(baseline), reference).rule == "rms"


@examples(60)
@given(results(), st.sampled_from([torch.float16, torch.bfloat16]))
def test_fp32_computed_in_16_bits_is_refused(reference, narrow):
    baseline = noisy(reference, torch.float32, 1)
    assert verdict(baseline, baseline.to(narrow).float(), reference).rule == "rms"


@examples(60)
@given(results(), DTYPES, st.data(), st.sampled_from([1.0, float("nan"), float("inf")]))
def test_one_corrupt_element_is_refused_and_named(reference, dtype, data, damage):
    index = tuple(data.draw(st.integers(0, size - 1)) for size in reference.shape)
    baseline = noisy(reference, dtype, 1)
    candidate = baseline.clone()
    candidate[index] += damage * reference.abs().max()
    found = verdict(baseline, candidate, reference)
    assert found.status == "failed"
    assert f"at {list(index)}" in found.reason and "drawn inputs, output" in found.reason


def spread_nans(dtype):
    """A library multiplies a NaN by the zeros of its padding, and so spreads it over eight rows."""
    reference = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).double()
    reference[0, 0] = float("nan")
    baseline, candidate = noisy(reference, dtype, 1), noisy(reference, dtype, 2)
    baseline[:8] = float("nan")
    return baseline, candidate, reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_candidate_need_not_spread_a_nan_as_far_as_the_baseline(dtype):
    assert verdict(*spread_nans(dtype), rounds_once=True).passed


@pytest.mark.parametrize("share, rule", [(0.9, None), (1.1, "element")])
def test_an_element_keeps_its_bound_where_the_baseline_has_spread_a_nan(share, rule):
    baseline, candidate, reference = spread_nans(torch.float32)
    typical = (baseline - reference)[8:].norm() / reference[8:].norm()
    row_rms = reference[3].square().mean().sqrt()
    bound = 16 * typical * row_rms + 4 * 2.0**-21 * (reference[3, 5].abs() + row_rms)
    candidate[3, 5] = reference[3, 5] + share * bound
    assert verdict(baseline, candidate, reference).rule == rule


def test_lower_precision_cannot_hide_where_the_baseline_has_spread_a_nan():
    baseline, candidate, reference = spread_nans(torch.float32)
    candidate[1:8] = candidate[1:8].half()
    assert verdict(baseline, candidate, reference).rule == "rms"


@examples(60)
@given(results())
def test_chunks_do_not_change_the_measurements(reference):
    arrays = noisy(reference, torch.float32, 1), noisy(reference, torch.float32, 2), reference
    whole = compare.compare("output", *arrays, slack=1).errors
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "CHUNK", 5000)
        chunked = compare.compare("output", *arrays, slack=1).errors
    for figure in ("reference_rms", "baseline_rms", "candidate_rms"):
        assert getattr(chunked, figure) == pytest.approx(getattr(whole, figure), rel=1e-6)


def large_result():
    return torch.rand(512, 512, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1


def test_truncating_instead_of_rounding_is_a_bias():
    reference = large_result()
    truncated = (reference.float().view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()
    assert verdict(reference.bfloat16(), truncated, reference).rule == "bias"


def test_a_scale_error_smaller_than_bf16_rounding_is_a_bias():
    reference = large_result() - 1.5
    assert verdict(reference.bfloat16(), (reference * 1.002).bfloat16(), reference).rule == "bias"


def test_a_generated_kernel_may_not_round_to_16_bits_twice():
    reference = large_result()
    twice = ((reference / 3).bfloat16().double() * 3).bfloat16()
    assert verdict(reference.bfloat16(), twice, reference).passed
    assert verdict(reference.bfloat16(), twice, reference, rounds_once=True).rule == "rms"


def test_a_small_error_in_one_place_hides_from_rms_but_not_from_the_element_rule():
    reference = large_result()
    candidate = reference.float()
    candidate[7, 9] += 1e-4
    assert verdict(reference.float(), candidate, reference).rule == "element"


def test_a_baseline_that_is_nowhere_near_float64_proves_nothing():
    reference = large_result()
    baseline = -reference.float()
    assert verdict(baseline, torch.zeros_like(baseline), reference).status == "inconclusive"


def test_a_result_that_hardly_varies_with_the_inputs_proves_nothing():
    reference = large_result()
    comparison = compare.compare(
        "output", reference.float(), noisy(reference, torch.float32, 1), reference, 1
    )
    case = CaseEvidence("drawn inputs", 1, (replace(comparison, variation=1e-9),))
    assert numeric.judge("correctness", Examination((case,)), 1).status == "inconclusive"


def test_without_float64_only_equal_values_pass():
    baseline = large_result().float()
    assert verdict(baseline, baseline.clone(), None).passed
    assert verdict(baseline, baseline.nextafter(baseline + 1), None).rule == "exact"


def test_an_integer_may_differ_only_towards_float64():
    baseline, reference = torch.tensor([3, 5, 7]), torch.tensor([3, 6, 7])
    assert verdict(baseline, reference, reference).passed
    assert verdict(baseline, torch.tensor([3, 5, 8]), reference).rule == "exact"


@pytest.mark.parametrize(
    "is_saturated, error, rule",
    [(False, 1.0, "element"), (True, 1.0, None), (True, 3.0, "element")],
)
def test_a_saturated_gradient_may_err_in_a_row_where_the_baseline_is_lucky(
    is_saturated, error, rule
):
    reference = torch.randn(
        64, 128, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    reference[:8] *= 1e3
    baseline, candidate = reference.float(), reference.float()
    baseline[8:16, 0] += torch.tensor([1.0, -1.0] * 4)
    candidate[20, 0] += error
    comparison = compare.compare("output.gradient.q", baseline, candidate, reference, slack=1)
    comparison = replace(comparison, largest_errors=(1.0, error))
    case = CaseEvidence("drawn inputs", 1, (comparison,), is_saturated=is_saturated)
    assert numeric.judge("correctness", Examination((case,)), informative_cases=1).rule == rule


def draw_model_outputs():
    """Return a float64 result and two correct ones, which magnify one rounding in a few rows."""
    generator = torch.Generator().manual_seed(0)
    reference, direction = torch.randn(2, 2048, 128, dtype=torch.float64, generator=generator)
    reference[-1] *= 1e-3
    direction[32:] = 0
    roundings = 1e-5 * torch.randn(2, 2048, 1, generator=generator)
    baseline, candidate = (reference + roundings * direction).float()
    return baseline, candidate, reference


def test_a_model_may_err_in_a_sensitive_row_where_the_baseline_is_lucky():
    assert verdict(*draw_model_outputs(), gate="model").passed
    assert verdict(*draw_model_outputs(), gate="correctness").rule == "element"


@pytest.mark.parametrize(
    "row, times, rule", [(100, 2.5, None), (100, 3.1, "element"), (-1, 0.01, "element")]
)
def test_a_model_s_row_is_held_to_the_baseline_s_worst_and_to_its_own_scale(row, times, rule):
    baseline, candidate, reference = draw_model_outputs()
    candidate[row, 7] += times * (baseline - reference).abs().max()
    assert verdict(baseline, candidate, reference, gate="model").rule == rule


@pytest.mark.parametrize(
    ("flips", "mismatches", "passes"),
    [(8, 28, True), (8, 29, False), (0, 1, False), (200, 100, True), (200, 101, False)],
)
def test_a_model_may_flip_integers_only_about_as_often_as_its_baseline(flips, mismatches, passes):
    reference = torch.arange(1000)
    baseline, candidate = reference.clone(), reference.clone()
    baseline[:flips] += 1
    candidate[-mismatches:] += 1

    assert verdict(baseline, candidate, reference, "model").passed == passes
    assert verdict(baseline, candidate, reference).rule == "exact"


@pytest.mark.parametrize(("mismatches", "passes"), [(6, True), (7, False)])
def test_flips_on_one_set_excuse_no_wrong_integers_on_another(mismatches, passes):
    reference = torch.arange(1000)
    flipped, wrong = reference + (reference < 50), reference + (reference < mismatches)
    sets = {"recorded": (reference, wrong), "signed": (flipped, reference)}
    cases = (
        CaseEvidence(name, 1, (compare.compare("output", *arms, reference, slack=1),))
        for name, arms in sets.items()
    )
    assert numeric.judge("model", Examination(tuple(cases)), 1).passed == passes


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
def test_a_quantized_output_may_flip_by_a_step_and_may_not_lose_its_tail(dtype):
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).double().clamp(-3, 3)
    reference, baseline = ((it * 40).round().to(dtype) for it in (values, values.bfloat16()))
    candidate = (values.half() * 40).round().to(dtype)
    assert verdict(baseline, candidate, reference, "model").passed
    candidate[-1] = 0
    assert verdict(baseline, candidate, reference, "model").rule == "exact"


@pytest.mark.parametrize("kind", ["offset", "gain"])
@pytest.mark.parametrize(
    ("baseline_shares", "standard_errors", "rule"),
    [(True, 3.9, None), (True, 4.1, "bias"), (False, 1.0, "bias")],
)
def test_errors_that_a_column_shares_count_once_if_the_baseline_s_are_shared_too(
    kind, baseline_shares, standard_errors, rule
):
    signs = torch.tensor([1.0, -1.0]).double()
    rows, columns = signs.repeat(128)[:, None], signs.repeat(64)
    reference = signs.repeat_interleave(128)[:, None].repeat(1, 128)
    scale = 1e-3 * (reference if kind == "gain" else 1)
    baseline = reference + scale * (columns if baseline_shares else rows * columns)
    candidate = reference + scale * (columns + standard_errors / 128**0.5)
    assert verdict(baseline.float(), candidate.float(), reference).rule == rule


@pytest.mark.parametrize("kind", ["offset", "gain"])
@pytest.mark.parametrize(("standard_errors", "rule"), [(3.0, None), (6.0, "bias")])
def test_a_biased_column_does_not_excuse_itself_if_the_baseline_s_errors_are_independent(
    kind, standard_errors, rule
):
    signs = torch.tensor([1.0, -1.0]).double()
    reference, rows = signs.repeat_interleave(2048)[:, None].repeat(1, 128), signs.repeat(2048)
    rows[:64] = 1  # so a column's 4,096 errors sum to 64, as independent ones do
    errors = rows[:, None] * signs.repeat(64)
    scale = 1e-3 * (reference if kind == "gain" else 1)
    baseline = reference + scale * errors
    errors[:, -1] += standard_errors * errors.norm() / len(errors)
    candidate = reference + scale * errors
    assert verdict(baseline.float(), candidate.float(), reference).rule == rule


@pytest.mark.parametrize("kind", ["offset", "gain"])
@pytest.mark.parametrize(("error", "bound"), [(2.0**-9, 2.0**-10), (2.0**-5, 2.0**-8)])
@pytest.mark.parametrize(("times", "rule"), [(0.98, None), (1.02, "bias")])
def test_a_model_may_share_half_the_baseline_s_error_up_to_one_bf16_rounding(
    kind, error, bound, times, rule
):
    signs = torch.tensor([1.0, -1.0]).double()
    reference = signs.repeat_interleave(128)[:, None].repeat(1, 128)
    baseline = reference + error * signs.repeat(128)[:, None] * signs.repeat(64)
    candidate = baseline + times * bound * (reference if kind == "gain" else 1)
    arms = baseline.float(), candidate.float(), reference
    assert verdict(*arms, gate="model").rule == rule
    assert verdict(*arms, gate="correctness").rule == "bias"

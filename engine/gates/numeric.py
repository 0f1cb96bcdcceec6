"""Gates 2 and 3 share this rule: a candidate must be about as close to float64 as the baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelopt.engine.core.measurements import (
    Bias,
    CaseEvidence,
    Comparison,
    Element,
    Errors,
    Examination,
)
from kernelopt.engine.core.types import Accuracy, GateName, Verdict
from kernelopt.engine.gates import tolerances
from kernelopt.engine.gates.verdicts import Refusal, inconclusive


def judge(
    gate: GateName, examination: Examination, informative_cases: int, *, rounds_once: bool = False
) -> Verdict:
    """Apply the rule to every output of every case.

    An output that ever differs from the baseline needs `informative_cases` cases that could have
    exposed an error. `rounds_once` holds 16-bit outputs to the accuracy of Inductor's own kernels.
    """
    cases, is_model = examination.cases, gate == "model"
    compared = [(case, each) for case in cases for each in case.comparisons]
    flipped = _find_flipped_by_rounding(each for _, each in compared) if is_model else set()
    try:
        for case in cases:
            judged = tuple(each for each in case.comparisons if each.output not in flipped)
            _check_case(replace(case, comparisons=judged), rounds_once, is_model)
    except Refusal as refusal:
        return refusal.verdict(gate)
    for case in cases:
        if case.unjudged:
            return inconclusive(gate, "power", f"{case.unjudged}, so only equal bits could pass")
    if not compared:
        return inconclusive(gate, "power", "there is no tensor output to compare")
    inexact = {each.output for _, each in compared if each.errors}
    informative = Counter(
        each.output
        for case, each in compared
        if _is_informative(case, each) or (is_model and _is_scale_informative(case, each))
    )
    for output in sorted(inexact):
        if informative[output] < informative_cases:
            detail = f"the baseline's {output} is so far from float64 that zeros would pass too"
            return inconclusive(gate, "power", detail)
    agreement = "as close to float64 as" if inexact or flipped else "exactly equal to"
    if any(case.against_baseline for case in cases):
        agreement = "with the same random draws, within rounding of"
    return Verdict(gate, "passed", f"{agreement} the baseline on {len(cases)} sets of inputs")


def summarize_accuracy(examinations: Iterable[Examination]) -> tuple[Accuracy, ...]:
    """Return each output's errors on the first inputs where it differs from the baseline."""
    found: dict[str, Accuracy] = {}
    for case in (case for examination in examinations for case in examination.cases):
        for each in case.comparisons:
            errors = None if case.against_baseline else each.errors
            if errors and not errors.allowance and (scale := errors.reference_rms):
                relative = (errors.baseline_rms / scale, errors.candidate_rms / scale)
                found.setdefault(each.output, Accuracy(each.output, *relative))
    return tuple(found.values())


def _find_flipped_by_rounding(comparisons: Iterable[Comparison]) -> set[str]:
    """Return the integer outputs that differ, but only as the baseline's own do."""
    outputs = defaultdict[str, list[Comparison]](list)
    for each in (it for it in comparisons if it.dtype.startswith(("int", "uint"))):
        outputs[each.output].append(each)
    return {name for name, sets in outputs.items() if _flips_rarely(sets) and _stays_near(sets)}


def _flips_rarely(sets: Sequence[Comparison]) -> bool:
    limit = min(
        tolerances.max_flips(sum(it.flips for it in sets)),
        tolerances.MAX_FLIP_SHARE * sum(it.count for it in sets),
    )
    is_spread = all(it.mismatches <= tolerances.max_flips_in_set(it.flips) for it in sets)
    return is_spread and 0 < sum(it.mismatches for it in sets) <= limit


def _stays_near(sets: Sequence[Comparison]) -> bool:
    """Hold a rounded amount, whose flips are many and small, near the baseline's largest one."""
    largest = [it.largest_errors or (0.0, 0.0) for it in sets]
    bound = tolerances.ELEMENT_FACTOR * max(baseline for baseline, _ in largest)
    is_near = all(candidate <= bound for _, candidate in largest)
    return is_near or sum(it.flips for it in sets) <= bound


def _check_case(case: CaseEvidence, rounds_once: bool, is_model: bool) -> None:
    if case.violation:
        raise Refusal(case.violation.rule, f"on {case.case}, {case.violation.detail}")
    for each in case.comparisons:
        where = f"on {case.case}, {each.output}"
        if each.first_mismatch:
            raise _refuse_mismatch(where, each, each.first_mismatch, case)
        if each.errors:
            floor = tolerances.floor(each.dtype, case.slack)
            bound = _rms_bound(each, each.errors, floor)
            if rounds_once and each.dtype in ("float16", "bfloat16"):
                bound = min(bound, _rounded_once_bound(each.errors, case.slack))
            errors = each.errors
            if is_model:  # where rounding flips a ReLU, each arm's gradient jumps elsewhere
                errors = _judge_by_largest(each, errors, tolerances.ELEMENT_FACTOR)
                errors = _allow_for_shared_error(_allow_for_sensitive_rows(errors))
            elif case.is_saturated:  # a row's error is one rounding, and may be small by luck
                errors = _judge_by_largest(each, errors, tolerances.RMS_FACTOR)
            _check_errors(where, errors, floor, bound, case)


def _judge_by_largest(each: Comparison, errors: Errors, factor: float) -> Errors:
    """Widen a gradient's element bound to a multiple of the baseline's largest error anywhere."""
    if each.largest_errors:
        baseline, candidate = each.largest_errors
        if candidate <= (bound := factor * baseline):
            return replace(errors, worst_bound=max(errors.worst_bound, bound))
    return errors


def _allow_for_sensitive_rows(errors: Errors) -> Errors:
    """Lift the element bound if no row is much further off than the baseline's worst one.

    A model magnifies a single rounding in some rows, and the baseline's may be small by luck.
    """
    if errors.largest_ratio is None or errors.largest_ratio > tolerances.SENSITIVE_ROW_FACTOR:
        return errors
    return replace(errors, worst_bound=math.inf)


def _allow_for_shared_error(errors: Errors) -> Errors:
    """Add to each bias's standard error that of a rounding which all elements share."""
    relative = errors.baseline_rms / (errors.reference_rms or math.inf)
    shared = min(tolerances.SHARED_ERROR_SHARE * relative, tolerances.MAX_SHARED_ERROR)

    def widen(bias: Bias, scale: float) -> Bias:
        return replace(bias, standard_error=math.hypot(bias.standard_error, shared * scale))

    offset, gain = widen(errors.offset, errors.reference_mean_abs), widen(errors.gain, 1.0)
    return replace(errors, offset=offset, gain=gain)


def _refuse_mismatch(where: str, each: Comparison, first: Element, case: CaseEvidence) -> Refusal:
    places = f"{where} differs at {each.mismatches:,} of {each.count:,} places"
    element = _describe_element(first, case)
    if each.dtype not in tolerances.FLOORS:
        return Refusal("exact", f"{places}, first {element}")
    if first.reference is None:
        cause = case.no_float64 or "float64 gives it another shape"
        return Refusal("exact", f"{places} and has no float64 form ({cause}), first {element}")
    return Refusal("non-finite", f"{places} in NaN or Inf, first {element}")


def _check_errors(
    where: str, errors: Errors, floor: float, rms_bound: float, case: CaseEvidence
) -> None:
    worst = _describe_element(errors.worst, case)
    if errors.candidate_rms > rms_bound:
        whose = "eager's" if case.against_baseline else "the baseline's"
        raise Refusal(
            "rms",
            f"{where} has an rms error of {errors.candidate_rms:.3g}, over the bound of "
            f"{rms_bound:.3g} ({whose} is {errors.baseline_rms:.3g}); worst {worst}",
        )
    if errors.has_outlier:
        bounded = f"off by {errors.worst_error:.3g}, over its bound of {errors.worst_bound:.3g}"
        raise Refusal("element", f"{where} has an element {bounded}: {worst}")
    for how, bias, scale, granted in (
        ("biased by", errors.offset, errors.reference_mean_abs, errors.allowance),
        ("scaled by 1 +", errors.gain, 1.0, errors.allowance / (errors.reference_rms or 1.0)),
    ):
        if abs(bias.candidate) > (bound := _bias_bound(bias, floor * scale) + granted):
            biased = f"is {how} {bias.candidate:.3g}, over the bound of {bound:.3g}"
            raise Refusal("bias", f"{where} {biased}; worst {worst}")


def _bias_bound(bias: Bias, floor: float) -> float:
    spread = tolerances.BIAS_STANDARD_ERRORS * bias.standard_error
    return tolerances.BIAS_FACTOR * abs(bias.baseline) + floor / 2 + spread


def _rms_bound(each: Comparison, errors: Errors, floor: float) -> float:
    few = each.count < tolerances.POOL_BELOW
    factor = tolerances.POOLED_RMS_FACTOR if few else tolerances.RMS_FACTOR
    return factor * errors.baseline_rms + floor * errors.reference_rms + errors.allowance


def _rounded_once_bound(errors: Errors, slack: float) -> float:
    floor = tolerances.ROUNDED_ONCE_FP32_FLOORS * tolerances.floor("float32", slack)
    bound = tolerances.ROUNDED_ONCE_FACTOR * errors.baseline_rms + floor * errors.reference_rms
    return bound + errors.allowance


def _is_informative(case: CaseEvidence, each: Comparison) -> bool:
    """Tell whether the rule would have refused zeros, and the previous case's output."""
    if each.errors is None:
        return each.magnitude > 0 and each.variation != 0
    bound = _rms_bound(each, each.errors, tolerances.floor(each.dtype, case.slack))
    return bound < each.errors.reference_rms and (each.variation is None or bound < each.variation)


def _is_scale_informative(case: CaseEvidence, each: Comparison) -> bool:
    """Tell whether the bias rule would have refused zeros and unrelated values, whose gain is 0.

    A deep model's 16-bit gradient may be too noisy for the rms rule to do so.
    """
    if not each.errors or not each.largest_errors or not each.errors.reference_rms:
        return False
    gain = _allow_for_shared_error(each.errors).gain
    bound = _bias_bound(gain, tolerances.floor(each.dtype, case.slack))
    is_unrelated = each.variation is None or each.variation >= each.errors.reference_rms
    return bound < tolerances.MAX_GAIN_BOUND and is_unrelated


def _describe_element(element: Element, case: CaseEvidence) -> str:
    baseline, reference = element.baseline, element.reference
    if case.against_baseline and reference is not None:
        baseline, reference = reference, None
    exact = "" if reference is None else f", float64 {reference:.9g}"
    return f"at {list(element.index)}: {element.candidate:.9g}, baseline {baseline:.9g}{exact}"

"""Gate 2 compares a kernel with the original and with float64, on many seeds and hard inputs."""

from kernelopt.engine.core.measurements import Examination, Screening
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import numeric
from kernelopt.engine.gates.verdicts import failed

INFORMATIVE_CASES = 2

# The screen only spares the timer from plainly wrong kernels, so these are far above rounding.
SCREEN_TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
MAX_SCREEN_TOLERANCE = 5e-2


def judge(examination: Examination, *, generated: bool) -> Verdict:
    return numeric.judge("correctness", examination, INFORMATIVE_CASES, rounds_once=generated)


def screen(screening: Screening, *, is_coarse: bool = False) -> Verdict | None:
    """Return a refusal if the output on recorded inputs is plainly wrong. This is never a pass.

    A baseline's fp32 results may be as coarse as its 16-bit ones, or as a library call's.
    """
    is_coarse |= not screening.differences.keys().isdisjoint(("float16", "bfloat16"))
    tolerances = {} if is_coarse else SCREEN_TOLERANCES
    if violation := screening.violation:
        return failed("correctness", violation.rule, f"on recorded inputs, {violation.detail}")
    for dtype, difference in screening.differences.items():
        if not difference <= tolerances.get(dtype, MAX_SCREEN_TOLERANCE):
            detail = f"{dtype} output differs from the baseline's by {difference:.3g} of its rms"
            return failed("correctness", "screen", f"on recorded inputs, its {detail}")
    return None

"""These are the numeric rule's constants. docs/gates.md gives the rule and how they were set."""

import math

# The error that any correct kernel is granted, relative to the result.
FLOORS = {"float64": 2.0**-50, "float32": 2.0**-21, "float16": 2.0**-12, "bfloat16": 2.0**-9}

RMS_FACTOR = 2.0
POOLED_RMS_FACTOR = 3.0
POOL_BELOW = 1000  # outputs with fewer elements are judged over several seeds together

# Inductor computes 16-bit results in fp32 and rounds once, so any correct restatement has all but
# the same error. One more 16-bit rounding would make it 1.4 times as large.
ROUNDED_ONCE_FACTOR = 1.1
ROUNDED_ONCE_FP32_FLOORS = 4.0

ELEMENT_FACTOR = 4.0
# The baseline is exact in some rows by luck. No row's allowance falls below this many times the
# baseline's typical error.
LUCKY_ROW_FACTOR = 4.0
# A few rows decide a whole model's largest error, so it gets the factor of a small output.
SENSITIVE_ROW_FACTOR = POOLED_RMS_FACTOR
MIN_ROW_LENGTH = 128
MAX_ROW_LENGTH = 65536

BIAS_FACTOR = 2.0
BIAS_STANDARD_ERRORS = 4.0
# In a whole model, one rounding can reach every element of an output, and no spread shows it. Its
# standard error is this share of the baseline's error, and four as at most a bf16 rounding.
SHARED_ERROR_SHARE = 1 / 8
MAX_SHARED_ERROR = 2.0**-8 / BIAS_STANDARD_ERRORS
MAX_GAIN_BOUND = 0.5  # a gradient whose scale is not held closer than this proves nothing

FLIP_STANDARD_ERRORS = 3.0
MAX_FLIP_SHARE = 0.1  # an output that rounding changes more often could hide a fault

# A near tie is sought with this many random shifts of the inputs, and their opposites.
NEAR_TIE_PATTERNS = 8
EXACT_TIE_SCALE = 2.0**-20  # of such a shift: far under fp32's rounding, and far over float64's

# Rounding errors in a sum of n terms grow as sqrt(n), by how much depends on the order.
SHORT_SUM = 256
LONG_SUM_SLACK = 4.0

# On degenerate rows the true result often cancels to zero. What is left is rounding, which a norm
# magnifies by 1 / sqrt(eps): about 2^-23 times 1,000 for an eps of 1e-6.
CANCELLATION_SHARE = 2.0**-10


def cancellation_share(dtype: str) -> float:
    """Return the error granted on degenerate sets, as a share of the output's ordinary rms."""
    return max(CANCELLATION_SHARE, ELEMENT_FACTOR * FLOORS.get(dtype, 0.0))


def max_flips(baseline_flips: int) -> float:
    """Return how many integers rounding may change, as when it decides a near tie of an argmax.

    Such ties are rare and independent, and their number grows in step with the error.
    """
    expected = RMS_FACTOR * baseline_flips
    return expected + FLIP_STANDARD_ERRORS * math.sqrt(expected)


def max_flips_in_set(baseline_flips: int) -> float:
    """Return that limit for one set of inputs, on which the baseline may have none by luck."""
    return max_flips(baseline_flips + 1)


def summation_slack(terms: int) -> float:
    return min(LONG_SUM_SLACK, max(1.0, math.sqrt(terms / SHORT_SUM)))


def floor(dtype: str, slack: float) -> float:
    """Return the relative error always granted. `slack` widens only the accumulator's share."""
    widened = FLOORS["float64" if dtype == "float64" else "float32"] * slack
    return max(FLOORS[dtype], widened)

"""The elementwise operators and the kinds of reduction that passes can recognize."""

import enum
from typing import Literal


class Operator(enum.Enum):
    """An operator's value is its Triton code, with `{0}` for the first argument."""

    LITERAL = "{literal}"
    FULL = "tl.full([], {literal}, {dtype})"
    FULL_LIKE = "tl.full([], {literal}, {0}.dtype)"
    CAST = "{0}.to({dtype})"
    NEG = "-{0}"
    ADD = "{0} + {1}"
    SUB = "{0} - {1}"
    MUL = "{0} * {1}"
    DIV = "{0} / {1}"
    AND = "{0} & {1}"
    EQ = "{0} == {1}"
    GT = "{0} > {1}"
    WHERE = "tl.where({0}, {1}, {2})"
    MAX = "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"
    MIN = "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"
    FMAX = "tl.maximum({0}, {1})"  # skips NaN
    RSQRT = "libdevice.rsqrt({0})"
    EXP = "libdevice.exp({0})"
    LOG1P = "libdevice.log1p({0})"
    ERF = "libdevice.erf({0})"
    TANH = "libdevice.tanh({0})"
    SIGMOID = "tl.sigmoid({0})"


FP32 = "tl.float32"

Reduction = Literal["sum", "max", "fmax", "min", "moments", "softmax", "argmax", "argmin"]

# A reduction's state over no elements.
IDENTITY: dict[Reduction, tuple[str, ...]] = {
    "sum": ("0.0",),
    "max": ('float("-inf")',),
    "fmax": ('float("nan")',),
    "min": ('float("inf")',),
    "moments": ("0.0", "0.0", "0.0"),  # Welford's mean, sum of squared deviations and count
    "softmax": ('float("-inf")', "0.0"),  # maximum, sum of exp(v - maximum)
    "argmax": ('float("-inf")', 'float("inf")'),  # the value, and its index as a float
    "argmin": ('float("inf")', 'float("inf")'),
}
# What follows the element in the state of one element alone, for the kinds whose states merge.
ONE_ELEMENT: dict[Reduction, list[float]] = {"moments": [0.0, 1.0], "softmax": [1.0]}
# The kinds whose state is one number, and the operator that combines two such numbers.
COMBINE: dict[Reduction, Operator] = {
    "sum": Operator.ADD,
    "max": Operator.MAX,
    "fmax": Operator.FMAX,
    "min": Operator.MIN,
}

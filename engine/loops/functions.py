"""Cheaper forms of common activations, at fp32's own error. Gate 2 checks each use."""

from kernelopt.engine.loops.reductions import ADD, EXP, MULTIPLY
from kernelopt.engine.loops.values import WHERE, Op, Stage, Value, number, op

# log2(erfc(x)) / x for x >= 0, highest power first: a minimax fit, with an error in erfc under
# 3e-8 (erfc + 0.02). The first is negative, so that erfc falls to zero and stays there.
ERFC_COEFFICIENTS = (
    *(-1.330396e-06, 2.5418585e-05, -0.00021092239, 0.00097419805, -0.002424768),
    *(0.00017753846, 0.027703034, -0.14831187, -0.9184405, -1.6279075),
)
SOFTPLUS_THRESHOLD = 20.0  # torch's default; past it tanh is 1, and before it nothing overflows


def with_cheaper_math(stage: Stage) -> Stage:
    return stage.changed(lambda old, new: _one_plus_erf(new) or _tanh_of_softplus(new) or new)


def _arguments(value: Value | None, template: str) -> tuple[Value, ...]:
    return value.arguments if isinstance(value, Op) and value.template == template else ()


def _is_number(value: Value, constant: float) -> bool:
    return value in (number(constant), op(str(constant)))


def _one_plus_erf(value: Value) -> Value | None:
    """GELU needs this only to an absolute error, which one polynomial gives for all inputs."""
    match _arguments(value, ADD):
        case (erf, one) if _is_number(one, 1.0) and _arguments(erf, "libdevice.erf({0})"):
            [x] = erf.children
        case _:
            return None
    size, polynomial = op("tl.abs({0})", x), number(ERFC_COEFFICIENTS[0])
    for coefficient in ERFC_COEFFICIENTS[1:]:
        polynomial = op(f"{{0}} * {{1}} + {coefficient}", polynomial, size)
    erfc = op("tl.exp2({0})", op(MULTIPLY, polynomial, size))
    return op("tl.where({0} > 0.0, 2.0 - {1}, {1})", x, erfc)


def _tanh_of_softplus(value: Value) -> Value | None:
    """Mish. With e = exp(x) and n = e (e + 2), this is n / (n + 2)."""
    [softplus] = _arguments(value, "libdevice.tanh({0})") or [None]
    match _arguments(softplus, WHERE):
        case (is_large, x, small) if small is op("libdevice.log1p({0})", op(EXP, x)):
            left, right = _arguments(is_large, "{0} > {1}") or (None, x)
            if left is x and _is_number(right, SOFTPLUS_THRESHOLD):
                n = op("{0} * ({0} + 2.0)", op(EXP, x))
                return op("tl.where({0}, 1.0, {1} / ({1} + 2.0))", is_large, n)
    return None

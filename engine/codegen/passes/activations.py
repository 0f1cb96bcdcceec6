"""Cheaper forms of common activations, at the same error once stored. Gate 2 checks each use."""

from collections.abc import Sequence

from kernelopt.engine.codegen.ir import Stage, values
from kernelopt.engine.codegen.ir.operators import FP32, Operator
from kernelopt.engine.codegen.ir.reductions import FAST_EXP
from kernelopt.engine.codegen.ir.values import Value, number, op
from kernelopt.engine.core.plan import Buffer

# Minimax fits of log2(erfc(x)) / x for x >= 0, highest power first. Each keeps falling, so that
# erfc reaches zero and stays there. Each comment bounds the error in erfc.
ERFC_FP32 = (  # 3e-8 (erfc + 0.02)
    *(-1.330396e-06, 2.5418585e-05, -0.00021092239, 0.00097419805, -0.002424768),
    *(0.00017753846, 0.027703034, -0.14831187, -0.9184405, -1.6279075),
)
ERFC_FP16 = (  # 2e-6 (erfc + 0.01)
    *(-9.954107e-06, 0.00034461502, -0.0045695966, 0.032537777),
    *(-0.15105207, -0.91768926, -1.6279777),
)
ERFC_BF16 = (-0.0022771603, 0.026315575, -0.14319891, -0.9220609, -1.6271801)  # 4e-5 (erfc + 0.001)
SQRT_HALF = 0.7071067811865476
SOFTPLUS_THRESHOLD = 20.0  # torch's default; past it tanh is 1, and before it nothing overflows

FAST_DIVIDE = "libdevice.fast_dividef({0}, {1})"  # gives 0 for a divisor over 2 ** 126


def use_fast_math(stage: Stage, buffers: Sequence[Buffer]) -> Stage:
    """Rewrite the stage's activations. 16-bit outputs allow more, as rounding hides the error."""
    if any(buffer.dtype == "float64" for buffer in buffers):
        return stage
    stored = {buffer.dtype for buffer in buffers if buffer.is_output}
    is_narrow = stored <= {"float16", "bfloat16"}
    fit = ERFC_FP32 if not is_narrow else ERFC_FP16 if "float16" in stored else ERFC_BF16
    if is_narrow:
        stage = stage.rewrite(lambda old, new: _rewrite_gelu(new, fit) or new)
    stage = stage.rewrite(lambda old, new: _rewrite_erf(new, fit) or _rewrite_mish(new) or new)
    if is_narrow:
        stage = stage.rewrite(lambda old, new: _rewrite_tanh(new) or _rewrite_sigmoid(new) or new)
        stage = stage.rewrite(lambda old, new: _rewrite_exp(new) or new)
    return stage


def _match(value: Value | None, operator: Operator) -> tuple[Value, ...]:
    """Return the arguments of that operator, looking through casts to fp32."""
    while values.is_cast(value, FP32):
        [value] = values.match(value, Operator.CAST)
    return values.match(value, operator)


def _is_number(value: Value, constant: float) -> bool:
    return value in (number(constant), op(Operator.LITERAL, literal=str(constant)))


def _match_one_plus(value: Value, function: Operator) -> Value | None:
    """Return the x of `1 + function(x)`."""
    terms = _match(value, Operator.ADD)
    for one, other in (terms, terms[::-1]) if terms else ():
        if _is_number(one, 1.0) and (arguments := _match(other, function)):
            return arguments[0]
    return None


def _rewrite_erf(value: Value, fit: Sequence[float]) -> Value | None:
    """Rewrite GELU's `1 + erf(x)` as one polynomial, which is enough for its absolute error."""
    if not (x := _match_one_plus(value, Operator.ERF)):
        return None
    size = op("tl.abs({0})", x)
    erfc = op("tl.exp2({0})", op(Operator.MUL, _compute_polynomial(fit, size), size))
    return op("tl.where({0} > 0.0, 2.0 - {1}, {1})", x, erfc)


def _rewrite_gelu(value: Value, fit: Sequence[float]) -> Value | None:
    """Rewrite a whole GELU, with its two factors in the polynomial: 9 instructions for 12."""
    halved, total = _match(value, Operator.MUL) or (value, value)
    scaled = _match(_match_one_plus(total, Operator.ERF), Operator.MUL)
    match (*_match(halved, Operator.MUL), *scaled):
        case (x, half, same, scale) if x is same and _is_number(half, 0.5):
            if _is_number(scale, SQRT_HALF):
                terms = [
                    float(f"{c * SQRT_HALF ** (len(fit) - at):.9g}") for at, c in enumerate(fit)
                ]
                tail = op("tl.exp2({0})", _compute_polynomial([*terms, -1.0], op("tl.abs({0})", x)))
                return op("{0} * tl.where({0} > 0.0, 1.0 - {1}, {1})", x, tail)
    return None


def _compute_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    polynomial = number(coefficients[0])
    for coefficient in coefficients[1:]:
        polynomial = op(f"{{0}} * {{1}} + {coefficient}", polynomial, x)
    return polynomial


def _rewrite_tanh(value: Value) -> Value | None:
    """Rewrite tanh-GELU's 1 + tanh and its gradient's 1 - tanh². Neither is small near 0."""
    if x := _match_one_plus(value, Operator.TANH):
        return _compute_one_plus_tanh(x)[0]
    match _match(value, Operator.SUB):
        case (one, square) if _is_number(one, 1.0):
            factors = {_match(each, Operator.TANH) for each in _match(square, Operator.MUL)}
            if len(factors) == 1 and (inner := factors.pop()):
                return op("{0} * tl.minimum({1}, 1e38) * {0}", *_compute_one_plus_tanh(*inner))
    return None


def _compute_one_plus_tanh(x: Value) -> tuple[Value, Value]:
    """Return 1 + tanh(x), and the exp(-2x) that it comes from."""
    power = op("tl.exp2({0} * -2.8853900817779268)", x)
    return op(FAST_DIVIDE, number(2.0), op("{0} + 1.0", power)), power


def _rewrite_sigmoid(value: Value) -> Value | None:
    """Rewrite the sigmoid, and SiLU's x / (1 + exp(-x)), with a fast division."""
    if arguments := _match(value, Operator.SIGMOID):
        power = op(Operator.EXP, op(Operator.NEG, *arguments))
        return op(FAST_DIVIDE, number(1.0), op("{0} + 1.0", power))
    match _match(value, Operator.DIV):
        case (numerator, divisor) if _match_one_plus(divisor, Operator.EXP):
            return op(FAST_DIVIDE, values.cast(numerator, FP32), divisor)
    return None


def _rewrite_exp(value: Value) -> Value | None:
    arguments = _match(value, Operator.EXP)
    return op(FAST_EXP, *arguments) if arguments else None


def _rewrite_mish(value: Value) -> Value | None:
    """Rewrite Mish's tanh(softplus(x)) as n / (n + 2), with e = exp(x) and n = e (e + 2)."""
    [softplus] = _match(value, Operator.TANH) or [None]
    match _match(softplus, Operator.WHERE):
        case (is_large, x, small) if small is op(Operator.LOG1P, op(Operator.EXP, x)):
            left, right = _match(is_large, Operator.GT) or (None, x)
            if left is x and _is_number(right, SOFTPLUS_THRESHOLD):
                n = op("{0} * ({0} + 2.0)", op(Operator.EXP, x))
                return op("tl.where({0}, 1.0, {1} / ({1} + 2.0))", is_large, n)
    return None

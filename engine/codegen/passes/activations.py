"""Cheaper forms of common activations, at the same error once stored. Gate 2 checks each use."""

from collections.abc import Collection, Sequence

from kernelopt.engine.codegen.ir.reductions import ADD, DIVIDE, EXP, MULTIPLY, QUICK_EXP, SUBTRACT
from kernelopt.engine.codegen.ir.values import TO_FLOAT, WHERE, Op, Stage, Value, cast, number, op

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
SOFTPLUS_THRESHOLD = 20.0  # torch's default; past it tanh is 1, and before it nothing overflows

TANH = "libdevice.tanh({0})"
QUICK_DIVIDE = "libdevice.fast_dividef({0}, {1})"  # gives 0 for a divisor over 2 ** 126


def with_cheaper_math(stage: Stage, stored: Collection[str]) -> Stage:
    """`stored` has the outputs' dtypes. Rounding to 16 bits hides an fp32 value's last bits."""
    is_narrow = set(stored) <= {"float16", "bfloat16"}
    fit = ERFC_FP32 if not is_narrow else ERFC_FP16 if "float16" in stored else ERFC_BF16
    stage = stage.changed(lambda old, new: _one_plus_erf(new, fit) or _tanh_of_softplus(new) or new)
    if is_narrow:
        stage = stage.changed(lambda old, new: _of_tanh(new) or _logistic(new) or new)
        stage = stage.changed(lambda old, new: _exponential(new) or new)
    return stage


def _arguments(value: Value | None, template: str) -> tuple[Value, ...]:
    while template != TO_FLOAT and (inside := _arguments(value, TO_FLOAT)):
        [value] = inside
    return value.arguments if isinstance(value, Op) and value.template == template else ()


def _is_number(value: Value, constant: float) -> bool:
    return value in (number(constant), op(str(constant)))


def _one_plus(value: Value, function: str) -> Value | None:
    """The x of `1 + function(x)`."""
    terms = _arguments(value, ADD)
    for one, other in (terms, terms[::-1]) if terms else ():
        if _is_number(one, 1.0) and (arguments := _arguments(other, function)):
            return arguments[0]
    return None


def _one_plus_erf(value: Value, fit: Sequence[float]) -> Value | None:
    """GELU needs this only to an absolute error, which one polynomial gives for all inputs."""
    if not (x := _one_plus(value, "libdevice.erf({0})")):
        return None
    size, polynomial = op("tl.abs({0})", x), number(fit[0])
    for coefficient in fit[1:]:
        polynomial = op(f"{{0}} * {{1}} + {coefficient}", polynomial, size)
    erfc = op("tl.exp2({0})", op(MULTIPLY, polynomial, size))
    return op("tl.where({0} > 0.0, 2.0 - {1}, {1})", x, erfc)


def _of_tanh(value: Value) -> Value | None:
    """GELU's other form needs 1 + tanh, and its gradient 1 - tanh². Neither is small near 0."""
    if x := _one_plus(value, TANH):
        return _one_plus_tanh(x)[0]
    match _arguments(value, SUBTRACT):
        case (one, square) if _is_number(one, 1.0):
            factors = {_arguments(factor, TANH) for factor in _arguments(square, MULTIPLY)}
            if len(factors) == 1 and (arguments := factors.pop()):
                return op("{0} * tl.minimum({1}, 1e38) * {0}", *_one_plus_tanh(arguments[0]))
    return None


def _one_plus_tanh(x: Value) -> tuple[Value, Value]:
    """With the exp(-2x) that it comes from."""
    power = op("tl.exp2({0} * -2.8853900817779268)", x)
    return op(QUICK_DIVIDE, number(2.0), op("{0} + 1.0", power)), power


def _logistic(value: Value) -> Value | None:
    """The sigmoid, and SiLU's x / (1 + exp(-x))."""
    if arguments := _arguments(value, "tl.sigmoid({0})"):
        return op(QUICK_DIVIDE, number(1.0), op("{0} + 1.0", op(EXP, op("-{0}", *arguments))))
    match _arguments(value, DIVIDE):
        case (numerator, divisor) if _one_plus(divisor, EXP):
            return op(QUICK_DIVIDE, cast(TO_FLOAT, numerator), divisor)
    return None


def _exponential(value: Value) -> Value | None:
    arguments = _arguments(value, EXP)
    return op(QUICK_EXP, *arguments) if arguments else None


def _tanh_of_softplus(value: Value) -> Value | None:
    """Mish. With e = exp(x) and n = e (e + 2), this is n / (n + 2)."""
    [softplus] = _arguments(value, TANH) or [None]
    match _arguments(softplus, WHERE):
        case (is_large, x, small) if small is op("libdevice.log1p({0})", op(EXP, x)):
            left, right = _arguments(is_large, "{0} > {1}") or (None, x)
            if left is x and _is_number(right, SOFTPLUS_THRESHOLD):
                n = op("{0} * ({0} + 2.0)", op(EXP, x))
                return op("tl.where({0}, 1.0, {1} / ({1} + 2.0))", is_large, n)
    return None

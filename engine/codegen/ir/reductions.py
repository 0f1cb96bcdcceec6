"""The arithmetic of each kind of reduction: one more element, and many states into one."""

from collections.abc import Sequence

from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.values import (
    COMBINE,
    MAXIMUM,
    TRUE,
    WHERE,
    Part,
    Reduce,
    Reduction,
    Value,
    number,
    op,
)

ADD, SUBTRACT, MULTIPLY, DIVIDE = (f"{{0}} {sign} {{1}}" for sign in "+-*/")
EXP = "libdevice.exp({0})"
# Its relative error grows with the size of its argument, by 2 ** -24 for each unit.
QUICK_EXP = "tl.exp2({0} * 1.4426950408889634)"
IS_NAN = "{0} != {0}"
SHARE = "tl.where({1} == 0.0, 0.0, {0} / {1})"


def stepped(kind: Reduction, state: Sequence[Value], added: Sequence[Value]) -> list[Value]:
    element = added[0]
    if kind in ("argmax", "argmin"):  # NaN wins, and of two equals the first
        beats = op("{0} > {1}" if kind == "argmax" else "{0} < {1}", element, state[0])
        is_nan, was_nan = (op(IS_NAN, value) for value in (element, state[0]))
        ties = op("({0} == {1}) | {2} & {3}", element, state[0], is_nan, was_nan)
        wins = op(
            "{0} | {1} & ~{2} | {3} & ({4} < {5})", beats, is_nan, was_nan, ties, added[1], state[1]
        )
        return [op(WHERE, wins, new, old) for new, old in zip(added, state, strict=True)]
    if kind == "moments":
        mean, squares, count = state
        count, deviation = op("{0} + 1.0", count), op(SUBTRACT, element, mean)
        step = op(MULTIPLY, deviation, op("1.0 / {0}", count))
        # Not `element - mean`: a fused multiply-add would leave the first element's rounding there.
        squares = op("{0} + {1} * ({1} - {2})", squares, deviation, step)
        return [op(ADD, mean, step), squares, count]
    if kind == "softmax":
        # One of the two terms is always scaled by 1, so one exponential does for both.
        # It can be the quick one, since a wide gap makes its term too small to matter.
        top, total = state
        gap = op("tl.where({0} == {1}, 0.0, -tl.abs({0} - {1}))", element, top)
        scaled = "tl.where({0} > {1}, {2} * {3} + 1.0, {2} + {3})"
        return [op(MAXIMUM, top, element), op(scaled, element, top, total, op(QUICK_EXP, gap))]
    return [op(COMBINE[kind], state[0], element)]


def in_passes(reduce: Reduce) -> list[Value]:
    """A reduction with a larger state as plain sums and maxima, for a row that is held whole."""

    def across(kind: Reduction, value: Value) -> Value:
        return Part(Reduce(kind, reduce.over, reduce.mask, (value,)), 0)

    first, *rest = reduce.arguments
    if reduce.kind in ("argmax", "argmin"):
        best = across("max" if reduce.kind == "argmax" else "min", first)
        is_best = op("({0} == {1}) | {2}", first, best, op(IS_NAN, first))
        return [best, across("min", op(WHERE, is_best, rest[0], number('float("inf")')))]
    if reduce.kind == "softmax":
        top = across("max", first)
        term = op(
            WHERE, op('{0} == float("-inf")', top), number(1.0), op(EXP, op(SUBTRACT, first, top))
        )
        return [top, across("sum", op(MULTIPLY, rest[0], term) if rest else term)]
    if rest:
        squares, counts = rest
        count, total = across("sum", counts), across("sum", op(MULTIPLY, counts, first))
    else:
        is_full = reduce.mask is TRUE
        count = number(float(extent(reduce.over))) if is_full else across("sum", number(1.0))
        total = across("sum", first)
    mean = op(SHARE, total, count)
    if rest:  # a sum of means rounds more than Inductor's pairwise merge, so add back what it lost
        lost = across("sum", op(MULTIPLY, counts, op(SUBTRACT, first, mean)))
        mean = op(ADD, mean, op(SHARE, lost, count))
    deviation = op(SUBTRACT, first, mean)
    term = op(MULTIPLY, deviation, deviation)
    if rest:
        term = op("{0} + {1} * {2} * {2}", squares, counts, deviation)
    # Inductor's running mean turns an infinity into NaN, unless that is the last element it meets.
    return [op("{0} + ({0} - {0})", mean), across("sum", term), count]

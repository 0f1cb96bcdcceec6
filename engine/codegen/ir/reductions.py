"""The arithmetic of each kind of reduction, for a looped and for a persistent kernel."""

from collections.abc import Sequence

from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.operators import COMBINE, Operator, Reduction
from kernelopt.engine.codegen.ir.values import TRUE, Part, Reduce, Value, number, op

# Its relative error grows with the size of its argument, by 2 ** -24 for each unit.
FAST_EXP = "tl.exp2({0} * 1.4426950408889634)"
IS_NAN = "{0} != {0}"
SAFE_DIVIDE = "tl.where({1} == 0.0, 0.0, {0} / {1})"


def accumulate(kind: Reduction, state: Sequence[Value], added: Sequence[Value]) -> list[Value]:
    """Return a reduction's state after one more element."""
    element = added[0]
    if kind in ("argmax", "argmin"):  # NaN wins, and of two equals the first
        beats = op(Operator.GT if kind == "argmax" else "{0} < {1}", element, state[0])
        is_nan, was_nan = (op(IS_NAN, value) for value in (element, state[0]))
        ties = op("({0} == {1}) | {2} & {3}", element, state[0], is_nan, was_nan)
        rule = "{0} | {1} & ~{2} | {3} & ({4} < {5})"
        wins = op(rule, beats, is_nan, was_nan, ties, added[1], state[1])
        return [op(Operator.WHERE, wins, new, old) for new, old in zip(added, state, strict=True)]
    if kind == "moments":
        mean, squares, count = state
        count, deviation = op("{0} + 1.0", count), op(Operator.SUB, element, mean)
        step = op(Operator.MUL, deviation, op("1.0 / {0}", count))
        # Not `element - mean`: a fused multiply-add would leave the first element's rounding there.
        squares = op("{0} + {1} * ({1} - {2})", squares, deviation, step)
        return [op(Operator.ADD, mean, step), squares, count]
    if kind == "softmax":
        # One of the two terms is always scaled by 1, so one exponential does for both.
        # It can be the fast one, since a wide gap makes its term too small to matter.
        top, total = state
        gap = op("tl.where({0} == {1}, 0.0, -tl.abs({0} - {1}))", element, top)
        scaled = "tl.where({0} > {1}, {2} * {3} + 1.0, {2} + {3})"
        return [op(Operator.MAX, top, element), op(scaled, element, top, total, op(FAST_EXP, gap))]
    return [op(COMBINE[kind], state[0], element)]


def expand_to_passes(reduce: Reduce) -> list[Value]:
    """Return a reduction's state as plain sums and maxima, for a row that is in registers."""

    def reduce_row(kind: Reduction, value: Value) -> Value:
        return Part(Reduce(kind, reduce.over, reduce.mask, (value,)), 0)

    first, *rest = reduce.arguments
    if reduce.kind in ("argmax", "argmin"):
        best = reduce_row("max" if reduce.kind == "argmax" else "min", first)
        is_best = op("({0} == {1}) | {2}", first, best, op(IS_NAN, first))
        places = op(Operator.WHERE, is_best, rest[0], number('float("inf")'))
        return [best, reduce_row("min", places)]
    if reduce.kind == "softmax":
        top = reduce_row("max", first)
        power = op(Operator.EXP, op(Operator.SUB, first, top))
        term = op(Operator.WHERE, op('{0} == float("-inf")', top), number(1.0), power)
        return [top, reduce_row("sum", op(Operator.MUL, rest[0], term) if rest else term)]
    if rest:
        squares, counts = rest
        count, total = reduce_row("sum", counts), reduce_row("sum", op(Operator.MUL, counts, first))
    else:
        is_full = reduce.mask is TRUE
        count = number(float(extent(reduce.over))) if is_full else reduce_row("sum", number(1.0))
        total = reduce_row("sum", first)
    mean = op(SAFE_DIVIDE, total, count)
    if rest:  # a sum of means rounds more than Inductor's pairwise merge, so add back what it lost
        lost = reduce_row("sum", op(Operator.MUL, counts, op(Operator.SUB, first, mean)))
        mean = op(Operator.ADD, mean, op(SAFE_DIVIDE, lost, count))
    deviation = op(Operator.SUB, first, mean)
    term = op(Operator.MUL, deviation, deviation)
    if rest:
        term = op("{0} + {1} * {2} * {2}", squares, counts, deviation)
    # Inductor's running mean turns an infinity into NaN, unless that is the last element it meets.
    return [op("{0} + ({0} - {0})", mean), reduce_row("sum", term), count]

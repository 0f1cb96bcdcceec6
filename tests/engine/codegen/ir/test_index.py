"""Index arithmetic is simplified by ranges. Whatever comes out must have the plain value."""

import itertools
import operator

from hypothesis import given
from hypothesis import strategies as st

from kernelopt.engine.codegen.ir.index import Axis, Index, PositivePart, flatten, unflatten
from tests.support.properties import examples

AXES = (Axis("a", 4), Axis("b", 6), Axis("c", 5))
POINTS = list(itertools.product(*(range(axis.extent) for axis in AXES)))
NUMBERS = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 12, 24, 30])

LEAVES = st.sampled_from(AXES).map(lambda a: (a.index, [p[AXES.index(a)] for p in POINTS]))


def with_number(pair, function, number):
    return function(pair[0], number), [function(value, number) for value in pair[1]]


def over(x, number):
    return (x - number).positive_part if isinstance(x, Index) else max(x - number, 0)


def extended(pairs):
    by_number = st.sampled_from([operator.mul, operator.floordiv, operator.mod, operator.sub, over])
    return st.builds(with_number, pairs, by_number, NUMBERS) | st.builds(
        lambda x, y, function: (function(x[0], y[0]), list(map(function, x[1], y[1]))),
        pairs,
        pairs,
        st.sampled_from([operator.add, operator.add, operator.sub]),
    )


def value(index, point):
    def of(atom):
        if isinstance(atom, Axis):
            return point[AXES.index(atom)]
        if isinstance(atom, PositivePart):
            return max(value(atom.base, point), 0)
        quotient = value(atom.base, point) // atom.divisor
        return quotient % atom.modulus if atom.modulus else quotient

    return index.constant + sum(factor * of(atom) for atom, factor in index.terms)


@examples(300)
@given(st.recursive(LEAVES, extended, max_leaves=8))
def test_simplifying_keeps_every_value_and_divides_nothing_negative(pair):
    index, expected = pair
    assert [value(index, point) for point in POINTS] == expected
    assert index.lowest <= min(expected) and max(expected) <= index.highest
    assert all(digit.base.lowest >= 0 for digit in index.find_divmods())


def test_a_dense_index_over_one_variable_needs_no_division():
    walker = Axis("x", 120)
    places = unflatten(walker.index, AXES)
    assert (flatten(AXES) * 3 + 5).substitute(places) == Index(((walker, 3),), 5)

"""Inductor's two launches for a long row, chunks and then their states, as one reduction."""

import re

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flattened, unflattened
from kernelopt.engine.codegen.ir.values import (
    COMBINE,
    IDENTITY,
    ONE_ELEMENT,
    TRUE,
    WHERE,
    Load,
    NotNegative,
    Op,
    Part,
    Reduce,
    Stage,
    Value,
)

CONSTANT = re.compile(r"""tl\.full\(\[\], (?:float\(['"])?(-?(?:inf|[\d.]+))(?:['"]\))?, \S+\)""")


def unsplit(stage: Stage, longer_than: int) -> Stage:
    def change(old: Value, outer: Value) -> Value:
        if not isinstance(outer, Reduce):
            return outer
        if not isinstance(first := outer.arguments[0], Part):
            return _with_padding_as_mask(outer)
        inner = first.of
        state = tuple(Part(inner, slot) for slot in range(len(IDENTITY[inner.kind])))
        if (inner.kind, state) != (outer.kind, outer.arguments) or not outer.over <= inner.axes:
            return outer
        whole = Reduce(inner.kind, inner.over | outer.over, inner.mask, inner.arguments)
        is_long = extent(whole.over) > longer_than
        return _without_padding(whole) if is_long and outer.mask is TRUE else outer

    return stage.changed(change)


def _with_padding_as_mask(reduce: Reduce) -> Reduce:
    """Inductor fills a ragged last chunk with the identity, and for moments gives each a weight."""
    choices = [choice for argument in reduce.arguments if (choice := _choice(argument))]
    if reduce.mask is not TRUE or len(choices) < len(reduce.arguments):
        return reduce
    (inside, *others), (element, *state), fills = zip(*choices, strict=True)
    if not isinstance(inside, NotNegative) or any(other is not inside for other in others):
        return reduce
    rest = [*map(_constant, state)]
    is_one_element = reduce.kind in COMBINE or rest == ONE_ELEMENT.get(reduce.kind)
    identity = [_constant(values.number(start)) for start in IDENTITY[reduce.kind]]
    if is_one_element and None not in identity and [*map(_constant, fills)] == identity:
        return Reduce(reduce.kind, reduce.over, inside, (element,))
    return reduce


def _choice(value: Value) -> tuple[Value, ...] | None:
    """Its condition, its value where that holds, and its value elsewhere."""
    if isinstance(value, Load):
        return value.mask, value, values.number(value.other)
    return value.arguments if isinstance(value, Op) and value.template == WHERE else None


def _constant(value: Value) -> float | None:
    found = isinstance(value, Op) and CONSTANT.fullmatch(value.template)
    return float(found[1]) if found else None


def _without_padding(reduce: Reduce) -> Reduce:
    """If its mask only ends the row early, over an axis of just that length."""
    if not isinstance(reduce.mask, NotNegative):
        return reduce
    inner = (value for value in values.ordered(reduce.arguments) if isinstance(value, Reduce))
    if any(each.over & reduce.over and each.axes & reduce.over for each in inner):
        return reduce  # a statistic of each chunk would become one of the whole row
    room = reduce.mask.index
    axes = sorted(reduce.over, key=lambda axis: -room.stride(axis))
    if Index(room.terms) != flattened(axes) * -1:
        return reduce
    row = Axis(f"{axes[0].name}u", room.constant + 1)
    arguments = (values.at(each, unflattened(row.index, axes)) for each in reduce.arguments)
    return Reduce(reduce.kind, row.axes, TRUE, tuple(arguments))

"""Undoes Inductor's split of a long reduction into two launches, so that rules can choose anew."""

import re

from kernelopt.engine.codegen.ir import Stage, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flatten, unflatten
from kernelopt.engine.codegen.ir.operators import COMBINE, IDENTITY, ONE_ELEMENT, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, NotNegative, Op, Part, Reduce, Value

NUMBER = re.compile(r"""(?:float\(['"])?(-?(?:inf|[\d.]+))(?:['"]\))?""")


def unsplit(stage: Stage, longer_than: int) -> Stage:
    def change(old: Value, outer: Value) -> Value:
        if not isinstance(outer, Reduce):
            return outer
        if not isinstance(first := outer.arguments[0], Part):
            return _turn_padding_into_mask(outer)
        inner = first.of
        is_merge = (inner.kind, inner.parts) == (outer.kind, outer.arguments)
        if not is_merge or not outer.over <= inner.axes:
            return outer
        whole = Reduce(inner.kind, inner.over | outer.over, inner.mask, inner.arguments)
        is_long = extent(whole.over) > longer_than
        return _remove_padding(whole) if is_long and outer.mask is TRUE else outer

    return stage.rewrite(change)


def _turn_padding_into_mask(reduce: Reduce) -> Reduce:
    """Mask a ragged last chunk, which Inductor fills with the identity or with zero weights."""
    choices = [choice for argument in reduce.arguments if (choice := _match_select(argument))]
    if reduce.mask is not TRUE or len(choices) < len(reduce.arguments):
        return reduce
    (inside, *others), (element, *state), fills = zip(*choices, strict=True)
    if not isinstance(inside, NotNegative) or any(other is not inside for other in others):
        return reduce
    rest = [*map(_read_constant, state)]
    is_one_element = reduce.kind in COMBINE or rest == ONE_ELEMENT.get(reduce.kind)
    identity = [_read_constant(values.number(start)) for start in IDENTITY[reduce.kind]]
    if is_one_element and None not in identity and [*map(_read_constant, fills)] == identity:
        return Reduce(reduce.kind, reduce.over, inside, (element,))
    return reduce


def _match_select(value: Value) -> tuple[Value, ...]:
    """Return a condition, the value where it holds, and the value elsewhere."""
    if isinstance(value, Load):
        return value.mask, value, values.number(value.other)
    return values.match(value, Operator.WHERE)


def _read_constant(value: Value) -> float | None:
    if not isinstance(value, Op) or value.operator not in (Operator.FULL, Operator.FULL_LIKE):
        return None
    found = NUMBER.fullmatch(value.literal)
    return float(found[1]) if found else None


def _remove_padding(reduce: Reduce) -> Reduce:
    """Reduce over an axis of the row's true length, if the mask only ends the row early."""
    if not isinstance(reduce.mask, NotNegative):
        return reduce
    inner = (value for value in values.toposort(reduce.arguments) if isinstance(value, Reduce))
    if any(each.over & reduce.over and each.axes & reduce.over for each in inner):
        return reduce  # a statistic of each chunk would become one of the whole row
    room = reduce.mask.index
    axes = sorted(reduce.over, key=lambda axis: -room.stride(axis))
    if Index(room.terms) != flatten(axes) * -1:
        return reduce
    row = Axis(f"{axes[0].name}u", room.constant + 1)
    arguments = (values.evaluate_at(each, unflatten(row.index, axes)) for each in reduce.arguments)
    return Reduce(reduce.kind, row.axes, TRUE, tuple(arguments))

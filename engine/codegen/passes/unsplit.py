"""Undoes Inductor's split of a long reduction over launches, so that rules can choose anew.

Inductor may split the chunks again, up to four levels deep, and pads the last chunk at each level.
"""

import re
from collections.abc import Mapping

from kernelopt.engine.codegen.ir import Stage, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flatten, unflatten
from kernelopt.engine.codegen.ir.operators import FP32, IDENTITY, ONE_ELEMENT, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, NotNegative, Op, Part, Reduce, Value, op

NUMBER = re.compile(r"""(?:float\(['"])?(-?(?:inf|[\d.]+))(?:['"]\))?""")


def unsplit(stage: Stage, longer_than: int) -> Stage:
    def change(old: Value, new: Value) -> Value:
        if not isinstance(new, Reduce):
            return new
        whole = outer = _turn_padding_into_mask(new)
        while inner := _find_chunks(whole):
            whole = _join(whole, inner)
        is_long = whole is not outer and extent(whole.over) > longer_than
        return _remove_padding(whole) if is_long else outer

    return stage.rewrite(change)


def _find_chunks(outer: Reduce) -> Reduce | None:
    """Return the reduction over each chunk, if this one merges those reductions' states."""
    first = outer.arguments[0]
    if isinstance(first, Part) and (first.of.kind, first.of.parts) == (outer.kind, outer.arguments):
        inner: Reduce | None = first.of
    else:
        inner = _match_two_pass_moments(outer)
    return inner if inner and outer.over <= inner.axes else None


def _match_two_pass_moments(outer: Reduce) -> Reduce | None:
    """Recognize the moments of a chunk that Inductor held in registers, and took as two sums."""
    if outer.kind != "moments" or not outer.merges:
        return None
    mean, squares, count = map(_strip_casts, outer.arguments)
    match values.match(mean, Operator.DIV), squares:
        case (Part(of=total), length), Part(of=second) if _strip_casts(length) is count:
            deviation = op(Operator.SUB, total.arguments[0], mean)
            expected = Reduce("sum", total.over, TRUE, (op(Operator.MUL, deviation, deviation),))
            is_plain = total.kind == "sum" and total.mask is TRUE and second is expected
            if is_plain and _read_constant(count) == extent(total.over):
                return Reduce("moments", total.over, TRUE, total.arguments)
    return None


def _join(outer: Reduce, inner: Reduce) -> Reduce:
    # Named after the inner axes, so that sums which one launch began end up over the same axes.
    prefix = "".join(axis.name for axis in sorted(inner.over))
    names = {
        axis: Axis(f"{prefix}o{at}", axis.extent) for at, axis in enumerate(sorted(outer.over))
    }
    mask = op(Operator.AND, outer.mask, inner.mask)
    whole = Reduce(inner.kind, inner.over | outer.over, mask, inner.arguments)
    return _reindex(whole, {axis: new.index for axis, new in names.items()})


def _reindex(reduce: Reduce, point: Mapping[Axis, Index]) -> Reduce:
    """Return the reduction with expressions in the place of some of the axes that it runs over."""
    over = reduce.over.difference(point).union(*(index.axes for index in point.values()))
    mask, *arguments = (values.evaluate_at(child, point) for child in reduce.children)
    return Reduce(reduce.kind, over, mask, tuple(arguments))


def _turn_padding_into_mask(reduce: Reduce) -> Reduce:
    """Mask a ragged last chunk, which Inductor fills with the identity or with zero weights."""
    identity = [_read_constant(values.number(start)) for start in IDENTITY[reduce.kind]]
    while None not in identity and all(choices := [*map(_match_select, reduce.arguments)]):
        (inside, *others), chosen, fills = zip(*choices, strict=True)
        conditions = _list_conditions(inside)
        is_edge = {inside} >= {*others} and all(isinstance(it, NotNegative) for it in conditions)
        if not is_edge or [*map(_read_constant, fills)] != identity:
            break
        every = dict.fromkeys([*_list_conditions(reduce.mask), *conditions])
        masked = Reduce(
            reduce.kind, reduce.over, values.fold_pairwise(Operator.AND, [*every]), chosen
        )
        if masked is reduce:
            break
        reduce = masked
    element, *state = reduce.arguments
    if [*map(_read_constant, state)] == ONE_ELEMENT.get(reduce.kind):
        return Reduce(reduce.kind, reduce.over, reduce.mask, (element,))
    return reduce


def _list_conditions(mask: Value) -> list[Value]:
    """Return the conditions that must all hold for the mask to."""
    if both := values.match(mask, Operator.AND):
        return [condition for side in both for condition in _list_conditions(side)]
    return [] if mask is TRUE else [mask]


def _match_select(value: Value) -> tuple[Value, ...]:
    """Return a condition, the value where it holds, and the value elsewhere."""
    bare = _strip_casts(value)
    if isinstance(bare, Load) and bare.mask is not TRUE:
        return bare.mask, value, values.number(bare.other)
    match values.match(bare, Operator.WHERE):
        case (condition, chosen, fill):
            return condition, chosen if bare is value else values.cast(chosen, FP32), fill
    return ()


def _strip_casts(value: Value) -> Value:
    while values.is_cast(value, FP32):
        [value] = values.match(value, Operator.CAST)
    return value


def _read_constant(value: Value) -> float | None:
    value = _strip_casts(value)
    if isinstance(value, values.IndexExpr) and not value.index.terms:
        return value.index.constant
    if not isinstance(value, Op) or value.operator not in (Operator.FULL, Operator.FULL_LIKE):
        return None
    found = NUMBER.fullmatch(value.literal)
    return float(found[1]) if found else None


def _remove_padding(reduce: Reduce) -> Reduce:
    """Reduce over axes of the true lengths, wherever the mask only ends some axes early."""
    inner = (value for value in values.toposort(reduce.arguments) if isinstance(value, Reduce))
    if any(each.over & reduce.over and each.axes & reduce.over for each in inner):
        return reduce  # a statistic of each chunk would become one of the whole row
    for room in (it.index for it in _list_conditions(reduce.mask) if isinstance(it, NotNegative)):
        axes = sorted(room.axes, key=room.stride, reverse=True)
        if room.axes <= reduce.over and Index(room.terms) == flatten(axes) * -1:
            row = Axis(f"{axes[0].name}u", room.constant + 1)
            return _remove_padding(_reindex(reduce, unflatten(row.index, axes)))
    return reduce

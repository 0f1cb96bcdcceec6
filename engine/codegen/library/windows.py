"""Finds where loads lie in a call's result, and rolls a pooling's window up into a reduction."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from kernelopt.engine.codegen.ir import Stage, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.operators import COMBINE, FP32, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Op, Part, Reduce, Value
from kernelopt.engine.core.plan import View

KINDS = {operator: kind for kind, operator in COMBINE.items()}


def locate(offset: Index, view: View) -> tuple[Index, ...]:
    """Return the coordinates of the element at that offset."""
    dims = zip(view.shape, view.stride, strict=True)
    place = tuple(offset // stride % size if stride else Index() for size, stride in dims)
    found = sum((at * stride for at, stride in zip(place, view.stride, strict=True)), Index())
    require(found == offset, "it reads beside the result")
    return place


def find_dims(value: Value, axes: frozenset[Axis], view: View) -> set[int]:
    """Return the view's dimensions along which those axes move the value's loads of it."""
    loads = (it for it in values.toposort([value]) if isinstance(it, Load))
    terms = (term for load in loads if load.pointer == view.buffer for term in load.index.terms)
    return {
        dim
        for atom, by in terms
        for dim, (size, stride) in enumerate(zip(view.shape, view.stride, strict=True))
        if atom.axes & axes and size > 1 and by < stride * size and by * atom.highest >= stride
    }


def roll_windows(stage: Stage, result: View) -> Stage:
    """Turn each unrolled sum or extreme over a box of pixels into a reduction.

    Unrolled, every tap is a convolution of its own, and all their tiles are held at once.
    """
    windows: dict[object, list[Load]] = {}
    for load in stage.loads:
        if load.pointer == result.buffer and load.is_plain:
            windows.setdefault(load.index.terms, []).append(load)
    for loads in windows.values():
        if len(loads) > 1 and (offset := _find_box(loads, result)):
            rolled = _roll(stage, loads, offset)
            stage = rolled if set(loads).isdisjoint(rolled.loads) else stage
    return stage


def _find_box(loads: Sequence[Load], result: View) -> Index | None:
    """Return an index that reaches each load's offset once, if they are a grid of pixels."""
    offsets = sorted(load.index.constant for load in loads)
    taps = [locate(Index((), offset), result) for offset in offsets]
    box, reached = Index((), offsets[0]), [offsets[0]]
    for dim, stride in itertools.islice(enumerate(result.stride), 2, None):
        first, *others = sorted({tap[dim].constant for tap in taps})
        axis, by = Axis(f"window{dim}", 1 + len(others)), (min(others, default=0) - first) * stride
        box += axis.index * by
        reached = [start + at * by for start in reached for at in range(axis.extent)]
    return box if sorted(reached) == offsets else None


def _roll(stage: Stage, loads: Sequence[Load], box: Index) -> Stage:
    inside: dict[Value, frozenset[Load]] = {load: frozenset([load]) for load in loads}
    for value in stage.nodes:
        inside.setdefault(value, frozenset().union(*map(inside.__getitem__, value.children)))
    root = next((value for value in stage.nodes if len(inside[value]) == len(loads)), None)
    if not (
        isinstance(root, Op) and isinstance(root.operator, Operator) and root.operator in KINDS
    ):
        return stage
    terms = list(_list_terms(root, root.operator, inside))
    moving = Load(loads[0].pointer, Index(loads[0].index.terms) + box, TRUE, "0.0")
    term, *others = values.rewrite(terms, lambda old, new: moving if old in loads else new)
    is_each_once = len(terms) == len(loads) and all(len(inside[each]) == 1 for each in terms)
    casts = (it for it in values.toposort([term]) if isinstance(it, Op) and it.arguments)
    is_fp32 = all(cast.dtype in ("", FP32) for cast in casts)  # as the loop's state is
    if not (is_each_once and is_fp32 and {term} >= {*others}):
        return stage
    rolled = Part(Reduce(KINDS[root.operator], box.axes, TRUE, (term,)), 0)
    return stage.rewrite(lambda old, new: rolled if old is root else new)


def _list_terms(
    value: Value, operator: Operator, inside: Mapping[Value, frozenset[Load]]
) -> Iterator[Value]:
    if len(inside[value]) > 1 and (sides := values.match(value, operator)):
        for side in sides:
            yield from _list_terms(side, operator, inside)
    else:
        yield value

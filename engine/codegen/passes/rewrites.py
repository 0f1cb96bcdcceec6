"""Changes to a stage that keep what it computes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flattened, unflattened
from kernelopt.engine.codegen.ir.values import (
    AND,
    COMBINE,
    FALSE,
    IDENTITY,
    TO_FLOAT,
    TRUE,
    Checked,
    Load,
    Op,
    Part,
    Position,
    Reduce,
    Stage,
    Store,
    Unsupported,
    Value,
    number,
    op,
)
from kernelopt.engine.core.plan import Scratch

LEAST_SHARED_LOADS = 1.5

NewScratch = Callable[[str, int], Scratch]


def unrolled(stage: Stage, chosen: Sequence[Reduce]) -> Stage:
    """A small window as straight code, in which each load's offset and bounds are known."""

    def change(old: Value, new: Value) -> Value:
        if not (isinstance(old, Part) and old.of in chosen and isinstance(new, Part)):
            return new
        reduce, axes = new.of, sorted(new.of.over, reverse=True)
        term = op(values.WHERE, reduce.mask, *reduce.arguments, number(IDENTITY[reduce.kind][0]))
        if len(values.ordered([term])) * extent(axes) > values.MOST_COPIES:
            raise Unsupported("it is too long")
        terms = [values.at(term, point) for point in _points(axes)]
        return values.folded(COMBINE[reduce.kind], terms)

    return stage.changed(change)


def without_one_hot_sums(stage: Stage) -> Stage:
    """Cross-entropy's gradient sums a row that depends on its column only by `label == column`."""

    def change(old: Value, part: Value) -> Value:
        if not (isinstance(part, Part) and part.of.kind == "sum" and part.of.mask is TRUE):
            return part
        axes, [term] = part.of.over, part.of.arguments
        for test in values.ordered([term]) if len(axes) == 1 else ():
            if label := _label_in(test, min(axes)):
                hit, miss = (_replaced_in(term, test, holds) for holds in (TRUE, FALSE))
                if axes.isdisjoint(hit.axes | miss.axes):
                    length = extent(axes)
                    is_hit = op(f"({{0}} >= 0) & ({{0}} < {length})", label)
                    one = op(values.WHERE, is_hit, hit, miss)
                    return op(TO_FLOAT, op(f"{{0}} + {{1}} * {length - 1}.0", one, miss))
        return part

    return stage.changed(change)


def _label_in(test: Value, axis: Axis) -> Value | None:
    """The other side of `… == column`, or -1 where that is no whole number."""
    if not isinstance(test, Op) or test.template != "{0} == {1}":
        return None
    for column, label in (test.arguments, test.arguments[::-1]):
        if isinstance(column, Position) and column.index == axis.index and axis not in label.axes:
            return op(
                values.WHERE,
                op("{0} == {0}.to(tl.int64)", label),
                label,
                Position(Index((), -1), "tl.int32"),
            )
    return None


def _replaced_in(value: Value, old: Value, new: Value) -> Value:
    return values.rewritten([value], lambda was, now: new if was is old else now)[0]


def parted(stage: Stage, axis: Axis, length: int) -> tuple[Stage, Stage]:
    """Pointwise work on the first `length` points of the axis, and on the rest."""
    first, rest = Axis(f"{axis.name}a", length), Axis(f"{axis.name}b", axis.extent - length)
    return stage.substituted({axis: first.index}), stage.substituted({axis: rest.index + length})


def joined(stage: Stage, runs: Sequence[tuple[Axis, ...]]) -> Stage:
    """Each run of axes as one."""
    for run in runs:
        if len(run) > 1:
            whole = Axis(f"{run[0].name}j", extent(run))
            stage = stage.substituted(unflattened(whole.index, run))
    return stage


def slid(stage: Stage, axis: Axis, count: int) -> tuple[Stage, Axis] | None:
    """`count` neighbours along the axis at once, if their windows overlap. Gives their first."""
    first = Axis(f"{axis.name}w", axis.extent - count + 1)
    if first.extent < 2 or stage.in_place:
        return None
    # A cheap first look: loads are shared only between places that differ by a constant.
    moving = [load for load in stage.loads if axis in load.axes]
    if len({(load.pointer, load.index.terms) for load in moving}) == len(moving):
        return None
    copies = [stage.substituted({axis: first.index + offset}) for offset in range(count)]
    together = Stage(tuple(store for copy in copies for store in copy.stores))
    shared = sum(first in load.axes for load in together.loads)
    return (together, first) if len(moving) * count >= LEAST_SHARED_LOADS * shared else None


def by_phase(stage: Stage, axes: Sequence[Axis]) -> Stage | None:
    """All points of these short axes at once, if they share loads, as in a pooling's gradient."""
    moving = [load for load in stage.loads if not load.axes.isdisjoint(axes)]
    if not moving or stage.in_place:
        return None
    copies = [stage.substituted(point) for point in _points(axes)]
    together = Stage(tuple(store for copy in copies for store in copy.stores))
    shared = len(together.loads) - (len(stage.loads) - len(moving))
    return together if len(moving) * len(copies) >= LEAST_SHARED_LOADS * shared else None


def widened(stage: Stage, axis: Axis, count: int) -> tuple[Stage, Axis]:
    """`count` neighbours, which must divide the axis, to each lane. Gives the lanes' axis."""
    lanes = Axis(f"{axis.name}v", axis.extent // count)
    copies = [stage.substituted({axis: lanes.index * count + offset}) for offset in range(count)]
    return Stage(tuple(store for copy in copies for store in copy.stores)), lanes


def along_pooled(stage: Stage, row: Axis, pooled: Axis) -> Stage:
    """Reductions over a row that is then pooled, by windows: each lane combines its own first."""
    count = row.extent // pooled.extent

    def change(old: Value, reduce: Value) -> Value:
        if not isinstance(reduce, Reduce) or row not in reduce.over:
            return reduce
        if reduce.kind not in COMBINE or pooled in reduce.axes | reduce.over:
            raise Unsupported("its reduction cannot be taken by windows")
        term = op(values.WHERE, reduce.mask, *reduce.arguments, number(IDENTITY[reduce.kind][0]))
        terms = [values.at(term, {row: pooled.index * count + at}) for at in range(count)]
        combined = values.folded(COMBINE[reduce.kind], terms)
        return Reduce(reduce.kind, reduce.over - {row} | {pooled}, TRUE, (combined,))

    return stage.changed(change)


def _points(axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        yield {axis: Index((), at) for axis, at in zip(axes, point, strict=True)}


@dataclass(frozen=True)
class Chunked:
    """A stage whose row axis is cut into equal chunks, the last of which may be ragged."""

    stage: Stage
    chunk: Axis
    within: Axis


def chunked(stage: Stage, axis: Axis, length: int) -> Chunked:
    chunk = Axis(f"{axis.name}c", -(axis.extent // -length))
    within = Axis(f"{axis.name}i", length)
    position = chunk.index * length + within.index
    valid = values.not_negative(Index((), axis.highest) - position)

    def masked(old: Value, new: Value) -> Value:
        if isinstance(new, (Load, Checked)) and axis in old.axes:
            return new.only_where(valid)
        if isinstance(new, Reduce) and chunk in new.over:
            return Reduce(new.kind, new.over, op(AND, new.mask, valid), new.arguments)
        return new

    changed = stage.changed(masked, lambda index: index.substituted({axis: position}))
    stores = (
        Store(new.pointer, new.index, new.value, valid if axis in old.index.axes else TRUE)
        for old, new in zip(stage.stores, changed.stores, strict=True)
    )
    return Chunked(Stage(tuple(stores)), chunk, within)


def split(
    stage: Stage, axis: Axis, length: int, order: Sequence[Axis], new_scratch: NewScratch
) -> list[Stage]:
    """Each reduction over the axis as two launches: chunks in parallel, and then their states.

    `order` is the layout for the states, fastest axis first.
    """
    stages = []
    while first := _innermost(stage, axis):
        roots = tuple(Store("", Index(), reduce) for reduce in first)
        early = [store for store in stage.unreduced_stores if axis in store.index.axes]
        pieces = chunked(Stage((*roots, *early)), axis, length)
        stage = Stage(tuple(store for store in stage.stores if store not in early))
        partials = list(pieces.stage.stores[len(roots) :])
        merged: dict[Value, Value] = {}
        for reduce, root in zip(first, pieces.stage.stores, strict=False):
            whole = root.value
            assert isinstance(whole, Reduce)
            piece = Reduce(whole.kind, whole.over - {pieces.chunk}, whole.mask, whole.arguments)
            layout = flattened([*(a for a in order if a in reduce.axes), pieces.chunk])
            parts = [Part(piece, slot) for slot in range(len(IDENTITY[piece.kind]))]
            states = tuple(_kept(part, layout, new_scratch, partials) for part in parts)
            merged[reduce] = Reduce(reduce.kind, pieces.chunk.axes, TRUE, states)
        stages.append(Stage(tuple(partials)))
        stage = _replaced(stage, merged)
        if axis in stage.axes or _innermost(stage, axis):
            totals: list[Store] = []
            used = [v for v in stage.values if isinstance(v, Part) and v.of in merged.values()]
            layouts = (flattened(a for a in order if a in part.axes) for part in used)
            kept = {
                p: _kept(p, at, new_scratch, totals) for p, at in zip(used, layouts, strict=True)
            }
            stages.append(Stage(tuple(totals)))
            stage = _replaced(stage, kept)
    return [*stages, stage]


def tabulated(
    stage: Stage, gathers: Sequence[Load], order: Sequence[Axis], new_scratch: NewScratch
) -> list[Stage]:
    """For each of these loads of floats, a launch that fills a table. Then the rest."""
    tables: list[Store] = []
    layouts = {each: flattened(a for a in order if a in each.axes) for each in gathers}
    kept = {each: _kept(each, at, new_scratch, tables) for each, at in layouts.items()}
    return [*(Stage((table,)) for table in tables), _replaced(stage, kept)]


def _innermost(stage: Stage, axis: Axis) -> list[Reduce]:
    along = [reduce for reduce in stage.reductions if axis in reduce.over]
    return [r for r in along if set(along).isdisjoint(values.ordered(r.children))]


def _kept(value: Value, layout: Index, new_scratch: NewScratch, stores: list[Store]) -> Value:
    pointer = new_scratch("float32", extent(layout.axes)).name
    stores.append(Store(pointer, layout, value))
    return Load(pointer, layout, TRUE, "0.0")


def _replaced(stage: Stage, others: Mapping[Any, Value]) -> Stage:
    return stage.changed(lambda old, new: others.get(old, new))

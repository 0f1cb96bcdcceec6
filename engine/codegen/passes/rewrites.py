"""Loop transformations that keep what a stage computes. Schedule rules choose among them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kernelopt.engine.codegen.ir import Unsupported, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent, flatten, unflatten
from kernelopt.engine.codegen.ir.operators import COMBINE, Operator
from kernelopt.engine.codegen.ir.stage import MAX_COPIES, Stage, Store
from kernelopt.engine.codegen.ir.values import TRUE, IndexExpr, Load, Part, Reduce, Value, op

MIN_SHARED_LOADS = 1.5  # uses of each load, for replicating a stage to pay
SMALL_WINDOW = 32  # a reduction up to this long is always worth unrolling

AddScratch = Callable[[str, int], str]  # takes a dtype and a size, and gives the pointer


def find_unrollable(reductions: Sequence[Reduce], max_length: int) -> list[Reduce]:
    return [r for r in reductions if r.kind in COMBINE and extent(r.over) <= max_length]


def unroll(stage: Stage, chosen: Sequence[Reduce]) -> Stage:
    """Unroll small reductions, so that each load's offset and bounds are known."""

    def change(old: Value, new: Value) -> Value:
        if not (isinstance(old, Part) and old.of in chosen and isinstance(new, Part)):
            return new
        reduce, axes = new.of, sorted(new.of.over, reverse=True)
        term = reduce.mask_element(reduce.mask)
        copies = len(values.toposort([term])) * extent(axes)
        require(copies <= MAX_COPIES, "unrolling would copy too many operations")
        terms = [values.evaluate_at(term, point) for point in list_points(axes)]
        return values.fold_pairwise(COMBINE[reduce.kind], terms)

    return stage.rewrite(change)


def remove_one_hot_sums(stage: Stage) -> Stage:
    """Remove the sum over a row that varies only by `label == column`, as in cross-entropy."""

    def change(old: Value, part: Value) -> Value:
        if not (isinstance(part, Part) and part.of.kind == "sum" and part.of.mask is TRUE):
            return part
        axes, [term] = part.of.over, part.of.arguments
        for test in values.toposort([term]) if len(axes) == 1 else ():
            if label := _match_label(test, min(axes)):
                hit, miss = (values.rewrite([term], {test: b}.get)[0] for b in (TRUE, values.FALSE))
                if axes.isdisjoint(hit.axes | miss.axes):
                    length = extent(axes)
                    is_hit = op(f"({{0}} >= 0) & ({{0}} < {length})", label)
                    one = op(Operator.WHERE, is_hit, hit, miss)
                    return values.to_fp32(op(f"{{0}} + {{1}} * {length - 1}.0", one, miss))
        return part

    return stage.rewrite(change)


def _match_label(test: Value, axis: Axis) -> Value | None:
    """Return the other side of `… == column`, as -1 where that is no whole number."""
    sides = values.match(test, Operator.EQ)
    for column, label in (sides, sides[::-1]) if sides else ():
        if isinstance(column, IndexExpr) and column.index == axis.index and axis not in label.axes:
            is_whole = op("{0} == {0}.to(tl.int64)", label)
            return op(Operator.WHERE, is_whole, label, IndexExpr(Index((), -1), "tl.int32"))
    return None


def peel(stage: Stage, axis: Axis, length: int) -> tuple[Stage, Stage]:
    """Split pointwise work into the first `length` points of the axis, and the rest."""
    first, rest = Axis(f"{axis.name}a", length), Axis(f"{axis.name}b", axis.extent - length)
    return stage.substitute({axis: first.index}), stage.substitute({axis: rest.index + length})


def collapse(stage: Stage, runs: Sequence[tuple[Axis, ...]]) -> Stage:
    """Turn each run of axes into one axis."""
    for run in runs:
        stage, _ = join(stage, run)
    return stage


def join(stage: Stage, axes: Sequence[Axis]) -> tuple[Stage, Axis]:
    """Turn the axes into one, in which the first varies fastest. Also return that axis."""
    if len(axes) == 1:
        return stage, axes[0]
    whole = Axis(f"{axes[0].name}j", extent(axes))
    return stage.substitute(unflatten(whole.index, axes)), whole


def vectorize(stage: Stage, axis: Axis, count: int) -> tuple[Stage, Axis]:
    """Give each lane `count` neighbors, which must divide the axis. Also return the new axis."""
    lanes = Axis(f"{axis.name}v", axis.extent // count)
    return replicate(stage, ({axis: lanes.index * count + at} for at in range(count))), lanes


def replicate(stage: Stage, points: Iterable[Mapping[Axis, Index]]) -> Stage:
    """Return a stage that does the work of all those points at once."""
    return Stage(tuple(store for point in points for store in stage.substitute(point).stores))


def reduce_by_windows(stage: Stage, row: Axis, pooled: Axis) -> Stage:
    """Reduce a row that is then pooled by windows, so that each lane first combines its own."""
    count = row.extent // pooled.extent

    def change(old: Value, reduce: Value) -> Value:
        if not isinstance(reduce, Reduce) or row not in reduce.over:
            return reduce
        if reduce.kind not in COMBINE or pooled in reduce.axes | reduce.over:
            raise Unsupported("its reduction cannot be taken by windows")
        term = reduce.mask_element(reduce.mask)
        terms = [values.evaluate_at(term, {row: pooled.index * count + at}) for at in range(count)]
        combined = values.fold_pairwise(COMBINE[reduce.kind], terms)
        return Reduce(reduce.kind, reduce.over - {row} | {pooled}, TRUE, (combined,))

    return stage.rewrite(change)


def list_points(axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        yield {axis: Index((), at) for axis, at in zip(axes, point, strict=True)}


def cut_into_chunks(stage: Stage, axis: Axis, length: int) -> tuple[Stage, Axis, Axis]:
    """Cut the axis into chunks, masking the last. Also return the axes across and within them."""
    chunk, within = make_chunks(axis, length)
    return cover(stage, axis, chunk.index * length + within.index), chunk, within


def make_chunks(axis: Axis, length: int) -> tuple[Axis, Axis]:
    """Return the axes across and within chunks of that length."""
    return Axis(f"{axis.name}c", cdiv(axis.extent, length)), Axis(f"{axis.name}i", length)


def cover(stage: Stage, axis: Axis, position: Index) -> Stage:
    """Walk the axis by other axes, which reach each position once. Mask those past its end."""
    valid = values.not_negative(Index((), axis.highest) - position)

    def mask_tail(old: Value, new: Value) -> Value:
        if isinstance(new, (Load, values.BoundsCheck)) and axis in old.axes:
            return new.add_mask(valid)
        if isinstance(old, Reduce) and isinstance(new, Reduce) and axis in old.over:
            return Reduce(new.kind, new.over, op(Operator.AND, new.mask, valid), new.arguments)
        return new

    changed = stage.rewrite(mask_tail, lambda index: index.substitute({axis: position}))
    stores = (
        Store(new.pointer, new.index, new.value, valid if axis in old.index.axes else TRUE)
        for old, new in zip(stage.stores, changed.stores, strict=True)
    )
    return Stage(tuple(stores))


def tabulate(
    stage: Stage, gathers: Sequence[Load], order: Sequence[Axis], add_scratch: AddScratch
) -> list[Stage]:
    """Return a stage that fills a table for each of these loads, and then the rest."""
    tables: list[Store] = []
    kept = spill_each(gathers, order, add_scratch, tables)
    return [*(Stage((table,)) for table in tables), stage.rewrite(kept.get)]


def spill(value: Value, layout: Index, add_scratch: AddScratch, stores: list[Store]) -> Value:
    """Add a store of the value to a new scratch buffer, and return the load from it."""
    pointer = add_scratch("float32", extent(layout.axes))
    stores.append(Store(pointer, layout, value))
    return Load(pointer, layout, TRUE, "0.0")


def spill_each(
    chosen: Sequence[Value], order: Sequence[Axis], add_scratch: AddScratch, stores: list[Store]
) -> dict[Value, Value]:
    """Spill each value over its own axes. `order` lays them out, fastest first."""
    layouts = {value: flatten(axis for axis in order if axis in value.axes) for value in chosen}
    return {value: spill(value, at, add_scratch, stores) for value, at in layouts.items()}

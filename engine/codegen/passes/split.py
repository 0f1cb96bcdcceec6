"""Splits long reductions over launches: chunks in parallel, and then a merge of their states."""

from collections.abc import Sequence

from kernelopt.engine.codegen.ir import Axis, Index, Stage, Store, values
from kernelopt.engine.codegen.ir.index import flatten
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Op, Part, Reduce, Value
from kernelopt.engine.codegen.passes.rewrites import AddScratch, cover, spill, spill_each

# With one fp32 argument, these give fp32. So a scratch buffer holds their results exactly.
ARITHMETIC = (Operator.ADD, Operator.SUB, Operator.MUL, Operator.DIV, Operator.RSQRT)


def split_reductions(
    stage: Stage, axis: Axis, position: Index, order: Sequence[Axis], add_scratch: AddScratch
) -> list[Stage]:
    """Return stages that reduce chunks of the axis, merge their states, and use the totals.

    `position` walks the axis by new axes. `order` is the layout for the states, fastest axis
    first. The reduced axes that it holds are left to the merge.
    """
    stages = []
    while first := _find_innermost(stage, axis):
        early = [store for store in stage.unreduced_stores if axis in store.index.axes]
        roots = (Store("", Index(), reduce) for reduce in first)
        pieces = cover(Stage((*roots, *early)), axis, position).stores
        partials = list(pieces[len(first) :])
        merged: dict[Value, Value] = {}
        for reduce, root in zip(first, pieces, strict=False):
            whole = root.value
            assert isinstance(whole, Reduce)
            left = whole.over.intersection(order)
            piece = Reduce(whole.kind, whole.over - left, whole.mask, whole.arguments)
            layout = flatten(each for each in order if each in whole.axes | left)
            states = tuple(spill(part, layout, add_scratch, partials) for part in piece.parts)
            merged[reduce] = Reduce(reduce.kind, left, TRUE, states)
        stages.append(Stage(tuple(partials)))
        stage = _without(stage, early).rewrite(merged.get)
        if axis in stage.axes or _find_innermost(stage, axis):
            totals, stage = _take_totals(stage, [*merged.values()], order, add_scratch)
            stages.append(totals)
    return [*stages, stage]


def _find_innermost(stage: Stage, axis: Axis) -> list[Reduce]:
    along = [reduce for reduce in stage.reductions if axis in reduce.over]
    return [r for r in along if set(along).isdisjoint(values.toposort(r.children))]


def _without(stage: Stage, stores: Sequence[Store]) -> Stage:
    return Stage(tuple(store for store in stage.stores if store not in stores))


def _take_totals(
    stage: Stage, merges: Sequence[Value], order: Sequence[Axis], add_scratch: AddScratch
) -> tuple[Stage, Stage]:
    """Return the stage that merges and does what is done once a row, and then the rest."""
    per_row = frozenset().union(*(merge.axes for merge in merges))

    def is_ready(value: Value) -> bool:
        return all(it in merges for it in values.toposort([value]) if isinstance(it, Reduce))

    def is_read_elsewhere(store: Store) -> bool:
        return any(load.pointer == store.pointer for load in _without(stage, [store]).loads)

    small = (store for store in stage.stores if store.index.axes == per_row)
    totals = [store for store in small if is_ready(store.value) and not is_read_elsewhere(store)]
    rest = _without(stage, totals)
    known: dict[Value, None] = {}  # such as the mean, and the reciprocal of the deviation
    for value in rest.nodes:
        is_total = isinstance(value, Part) and value.of in merges
        is_arithmetic = isinstance(value, Op) and value.operator in ARITHMETIC
        follows = is_arithmetic and any(child in known for child in value.children)
        if is_total or (follows and value.axes <= per_row and is_ready(value)):
            known[value] = None
    used = {child for value in rest.nodes if value not in known for child in value.children}
    used |= {store.value for store in rest.stores}
    kept = spill_each([value for value in known if value in used], order, add_scratch, totals)
    return Stage(tuple(totals)), rest.rewrite(kept.get)

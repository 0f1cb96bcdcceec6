"""Fuses a region's launches into one stage, by computing each stored value where it is loaded."""

import itertools
import math
from collections.abc import Iterator

from kernelopt.engine.codegen.ir import Unsupported, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.operators import FP32, Operator
from kernelopt.engine.codegen.ir.stage import MAX_COPIES, Stage, Store
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Reduce, Scan, Value, op
from kernelopt.engine.codegen.parse_triton import parse_kernel
from kernelopt.engine.core.plan import Region

# How a value reads back after it is stored. Inductor computes 16-bit floats in fp32, unrounded.
READ_BACK = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), FP32),
    **{name: f"tl.{name}" for name in ("float64", "uint8", "int8", "int16", "int32", "int64")},
    "bool": "tl.int1",
}


def fuse(region: Region) -> Stage:
    """Return the fused stage. The last launch must use all the others and make every output."""
    plan = region.baseline
    written: dict[str, Store] = {}
    writers: dict[str, int] = {}
    unused: set[int] = set()
    for number, step in enumerate(plan.steps):
        stage = parse_kernel(plan.source, step, f"s{number}")
        _check_aliasing(region, stage, written)
        unused = unused - {writers.get(load.pointer) for load in stage.loads} | {number}
        stage = remove_divisions(stage)
        if step is plan.steps[-1]:
            stage = _add_earlier_outputs(region, stage, written)
        stage = remove_divisions(_inline(region, stage, written))
        for store in stage.stores:
            is_whole = store.pointer not in written or _fills(region, store)
            require(is_whole, "two launches each write a part of one buffer")
            written[store.pointer], writers[store.pointer] = store, number
    require(len(unused) <= 1, "its launches do not feed each other")
    outputs = [store for store in written.values() if region.get_buffer(store.pointer).is_output]
    require(outputs and set(outputs) <= set(stage.stores), "an earlier launch has its own output")
    return remove_divisions(Stage(tuple(outputs)))


def _check_aliasing(region: Region, stage: Stage, written: dict[str, Store]) -> None:
    stored = [*written, *(store.pointer for store in stage.stores)]
    for load, pointer in itertools.product(stage.loads, stored):
        is_shared = region.get_pointer(load.pointer).buffer == region.get_pointer(pointer).buffer
        require(load.pointer == pointer or not is_shared, "it writes an input through another view")


def _fills(region: Region, store: Store) -> bool:
    """Return whether the store overwrites all that its pointer held."""
    return extent(store.index.axes) >= math.prod(region.get_pointer(store.pointer).shape)


def _covers(region: Region, store: Store, load: Load) -> bool:
    """Return whether the load reads only what the store wrote. A concatenation's may not."""
    if extent(store.index.axes) >= region.get_buffer(store.pointer).numel:
        return True
    has_no_holes = extent(store.index.axes) == store.index.highest - store.index.lowest + 1
    return _fills(region, store) and has_no_holes and load.index.highest <= store.index.highest


def _add_earlier_outputs(region: Region, stage: Stage, written: dict[str, Store]) -> Stage:
    """Store an earlier launch's output where this launch loads the whole of it.

    With it go the outputs that were stored at the same index, such as a norm's running mean.
    """
    stores = {store.pointer: store for store in stage.stores}
    outputs = [store for store in written.values() if region.get_buffer(store.pointer).is_output]
    for load in stage.loads:
        earlier, axes = written.get(load.pointer), load.index.axes
        if earlier and load.is_plain:
            is_whole = load.index.is_one_to_one and extent(axes) == extent(earlier.index.axes)
            if is_whole and (axes <= stage.axes or stage.axes <= axes):
                for pointer in (it.pointer for it in outputs if it.index == earlier.index):
                    value = Load(pointer, load.index, TRUE, "0.0")
                    stores.setdefault(pointer, Store(pointer, load.index, value))
    return Stage(tuple(stores.values()))


def _inline(region: Region, stage: Stage, written: dict[str, Store]) -> Stage:
    def forward(old: Value, load: Value) -> Value:
        if not isinstance(load, Load) or not (store := written.get(load.pointer)):
            return load
        require(not isinstance(load, Gather), "a launch gathers from what an earlier one wrote")
        buffer = region.get_buffer(load.pointer)
        if buffer.dtype not in READ_BACK or (buffer.is_input and not _covers(region, store, load)):
            raise Unsupported("a launch reads more than the one before it wrote")
        value = values.cast(_forward_store(store, load), READ_BACK[buffer.dtype])
        other = op(Operator.FULL_LIKE, value, literal=load.other)
        return op(Operator.WHERE, load.mask, value, other)

    stores = [written[load.pointer] for load in stage.loads if load.pointer in written]
    copies = sum(len(values.toposort([store.value])) for store in stores)
    require(copies <= MAX_COPIES, "inlining would copy too many operations")
    return stage.rewrite(forward)


def _forward_store(store: Store, load: Load) -> Value:
    """Return the stored value at the load's index, by solving the store's index for its axes."""
    require(store.index.is_one_to_one, "a store's index cannot be solved")
    solved, own = store.index.solve(load.index - store.index.constant), Index(store.index.terms)

    def reindex(index: Index) -> Index:
        if own.terms and set(own.terms) <= set(index.terms):  # same layout: nothing to solve
            return (index - own).substitute(solved) + load.index - store.index.constant
        return index.substitute(solved)

    value = values.reindex_masked(store.value, reindex, load.mask)
    if load.mask is not TRUE and any(isinstance(v, Scan) for v in values.toposort([value])):
        raise Unsupported("a scan is read under a mask")
    return value


def remove_divisions(stage: Stage) -> Stage:
    """Cut axes in two where indices divide them, until the divisions are gone."""
    while cut := next(_list_cuts(stage), None):
        stage = _cut(stage, *cut)
    return stage


def _list_cuts(stage: Stage) -> Iterator[tuple[Axis, int]]:
    scanned = {axis for scan in stage.scans for axis in (scan.along, *scan.at.axes)}
    for digit in (digit for index in stage.indices for digit in index.find_divmods()):
        for boundary in (digit.divisor, digit.divisor * (digit.modulus or 1)):
            for axis, stride in digit.base.terms:
                if isinstance(axis, Axis) and axis not in scanned:
                    yield from _list_cuts_at(axis, abs(stride), boundary)


def _list_cuts_at(axis: Axis, stride: int, boundary: int) -> Iterator[tuple[Axis, int]]:
    length, is_ragged = divmod(boundary, stride)
    if not is_ragged and 1 < length < axis.extent and axis.extent % length == 0:
        yield axis, length


def _cut(stage: Stage, axis: Axis, length: int) -> Stage:
    low, high = Axis(f"{axis.name}0", length), Axis(f"{axis.name}1", axis.extent // length)
    return stage.substitute({axis: low.index + high.index * length})


def align_reductions(stage: Stage) -> Stage:
    """Let a reduction or scan share axes with what reads the same row, to load it once."""
    while (changed := next(_list_alignments(stage), None)) is not None:
        stage = changed
    return _order_along_scan(stage) if stage.scans else stage


def _list_alignments(stage: Stage) -> Iterator[Stage]:
    for reduce in stage.reductions:
        if reduce.over <= stage.axes or stage.scans:
            continue
        overlapping = [other for other in stage.reductions if other.over & reduce.over]
        within = [other for other in stage.reductions if other.axes & reduce.over]
        taken = reduce.over.union(*(r.axes for r in overlapping), *(r.over for r in within))
        if any(other.over != reduce.over for other in overlapping):
            continue
        inside = [v for v in values.toposort(reduce.arguments) if isinstance(v, Load)]
        for own, other in itertools.product(inside, stage.loads):
            row = other.index.axes - own.index.axes
            is_row = extent(row) == extent(reduce.over) and taken.isdisjoint(row)
            is_apart = reduce.over <= own.index.axes - other.index.axes
            if own.pointer == other.pointer and is_row and is_apart:
                yield from _align_onto(stage, reduce, own.index, other.index, row)


def _align_onto(
    stage: Stage, reduce: Reduce, own: Index, other: Index, row: frozenset[Axis]
) -> Iterator[Stage]:
    mine = {own.stride(axis): axis for axis in sorted(reduce.over)}
    theirs = {other.stride(axis): axis for axis in sorted(row)}
    for one, two in ((mine, theirs), (theirs, mine)):
        for (stride, axis), boundary in itertools.product(one.items(), two):
            if stride > 0:
                yield from (_cut(stage, *cut) for cut in _list_cuts_at(axis, stride, boundary))
    sizes = [{stride: axis.extent for stride, axis in side.items()} for side in (mine, theirs)]
    if sizes[0] == sizes[1] and len(mine) == len(reduce.over):
        renamed = {axis: theirs[stride].index for stride, axis in mine.items()}
        if own.substitute(renamed) == other:
            yield stage.substitute(renamed)


def _order_along_scan(stage: Stage) -> Stage:
    """Make the stores follow the scan's own order, which folds a later flip into the store."""
    scan = stage.scans[0]
    match scan.at.terms:
        case [(Axis() as axis, 1 | -1 as sign)] if axis.extent == scan.along.extent:
            stage = stage.substitute({axis: (scan.along.index - scan.at.constant) * sign})
    is_in_order = all(s.at == scan.along.index and s.along == scan.along for s in stage.scans)
    require(is_in_order and not stage.reductions, "a scan is not read in its order")
    return stage

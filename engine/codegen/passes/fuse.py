"""Makes one stage of a region's launches, by computing each stored value where it is loaded."""

import itertools
import math
from collections.abc import Iterator

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.values import (
    TO_FLOAT,
    TRUE,
    Gather,
    Load,
    Reduce,
    Scan,
    Stage,
    Store,
    Unsupported,
    Value,
    cast,
    op,
)
from kernelopt.engine.codegen.parse_triton import lift
from kernelopt.engine.core.plan import Region

# How a value reads back after it is stored. Inductor computes 16-bit floats in fp32, unrounded.
READ_BACK = dict.fromkeys(("float32", "float16", "bfloat16"), TO_FLOAT) | {
    "bool": "{0}.to(tl.int1)",
    "float64": "{0}.to(tl.float64)",
    **{name: f"{{0}}.to(tl.{name})" for name in ("uint8", "int8", "int16", "int32", "int64")},
}


def fuse(region: Region) -> Stage:
    """Raises `Unsupported` unless the last launch uses all the others and can make every output."""
    plan = region.baseline
    written: dict[str, Store] = {}
    writers: dict[str, int] = {}
    unused: set[int] = set()
    for number, step in enumerate(plan.steps):
        stage = lift(plan.source, step, f"s{number}")
        _check_aliasing(region, stage, written)
        unused = unused - {writers.get(load.pointer) for load in stage.loads} | {number}
        stage = _refined(stage)
        if step is plan.steps[-1]:
            stage = _with_earlier_outputs(region, stage, written)
        stage = _refined(_inlined(region, stage, written))
        for store in stage.stores:
            if store.pointer in written and not _fills(region, store):
                raise Unsupported("two launches each write a part of one buffer")
            written[store.pointer], writers[store.pointer] = store, number
    if len(unused) > 1:
        raise Unsupported("its launches do not feed each other")
    outputs = [store for store in written.values() if region.get_buffer(store.pointer).is_output]
    if not outputs or not set(outputs) <= set(stage.stores):
        raise Unsupported("an earlier launch has an output of its own")
    return _refined(Stage(tuple(outputs)))


def _check_aliasing(region: Region, stage: Stage, written: dict[str, Store]) -> None:
    def owner(pointer: str) -> int:
        return region.pointers[int(pointer[1:])].buffer

    stored = [*written, *(store.pointer for store in stage.stores)]
    for load, pointer in itertools.product(stage.loads, stored):
        if load.pointer != pointer and owner(load.pointer) == owner(pointer):
            raise Unsupported("it reads a buffer that it writes through another view")


def _fills(region: Region, store: Store) -> bool:
    """Whether nothing that the pointer held before can still be read."""
    pointer = region.pointers[int(store.pointer[1:])]
    return extent(store.index.axes) >= math.prod(pointer.shape)


def _covers(region: Region, store: Store, load: Load) -> bool:
    """A concatenation's first part has the pointer of the whole, which a later launch may read."""
    if extent(store.index.axes) >= region.get_buffer(store.pointer).numel:
        return True
    has_no_holes = extent(store.index.axes) == store.index.highest - store.index.lowest + 1
    return _fills(region, store) and has_no_holes and load.index.highest <= store.index.highest


def _with_earlier_outputs(region: Region, stage: Stage, written: dict[str, Store]) -> Stage:
    """An earlier launch's output is stored where this one loads the whole of it."""
    stores = {store.pointer: store for store in stage.stores}
    for load in stage.loads:
        earlier, axes = written.get(load.pointer), load.index.axes
        if earlier and region.get_buffer(load.pointer).is_output and load.mask is TRUE:
            is_whole = load.index.is_one_to_one and extent(axes) == extent(earlier.index.axes)
            if is_whole and (axes <= stage.axes or stage.axes <= axes):
                stores.setdefault(load.pointer, Store(load.pointer, load.index, load))
    return Stage(tuple(stores.values()))


def _inlined(region: Region, stage: Stage, written: dict[str, Store]) -> Stage:
    def computed(old: Value, load: Value) -> Value:
        if not isinstance(load, Load) or not (store := written.get(load.pointer)):
            return load
        if isinstance(load, Gather):
            raise Unsupported("a launch gathers from what the one before it wrote")
        buffer = region.get_buffer(load.pointer)
        if buffer.dtype not in READ_BACK or (buffer.is_input and not _covers(region, store, load)):
            raise Unsupported("a launch reads more than the one before it wrote")
        value = _value_at(store, load)
        value = cast(READ_BACK[buffer.dtype], value)
        other = op(f"tl.full([], {load.other}, {{0}}.dtype)", value)
        return op(values.WHERE, load.mask, value, other)

    stores = [written[load.pointer] for load in stage.loads if load.pointer in written]
    if sum(len(values.ordered([store.value])) for store in stores) > values.MOST_COPIES:
        raise Unsupported("it is too long")
    return stage.changed(computed)


def _value_at(store: Store, load: Load) -> Value:
    """Solves the store's index for its axes."""
    if not store.index.is_one_to_one:
        raise Unsupported("a store's index cannot be solved")
    rest, solved = load.index - store.index.constant, dict[Axis, Index]()
    for atom, stride in reversed(store.index.terms):
        [axis] = atom.axes
        solved[axis], rest = rest // stride, rest % stride
    own = Index(store.index.terms)

    def reindex(index: Index) -> Index:
        if own.terms and set(own.terms) <= set(index.terms):  # same layout: nothing to solve
            return (index - own).substituted(solved) + load.index - store.index.constant
        return index.substituted(solved)

    value = values.moved(store.value, reindex, load.mask)
    if load.mask is not TRUE and any(isinstance(v, Scan) for v in values.ordered([value])):
        raise Unsupported("a scan is read under a mask")
    return value


def _refined(stage: Stage) -> Stage:
    """Cuts axes where indices divide them, until divisions are gone."""
    while cut := next(_cuts(stage), None):
        stage = _cut(stage, *cut)
    return stage


def _cuts(stage: Stage) -> Iterator[tuple[Axis, int]]:
    scanned = {axis for scan in stage.scans for axis in (scan.along, *scan.at.axes)}
    for digit in (digit for index in stage.indices for digit in index.digits()):
        for boundary in (digit.divisor, digit.divisor * (digit.modulus or 1)):
            for axis, stride in digit.base.terms:
                if isinstance(axis, Axis) and axis not in scanned:
                    yield from _cut_at(axis, abs(stride), boundary)


def _cut_at(axis: Axis, stride: int, boundary: int) -> Iterator[tuple[Axis, int]]:
    length, is_ragged = divmod(boundary, stride)
    if not is_ragged and 1 < length < axis.extent and axis.extent % length == 0:
        yield axis, length


def _cut(stage: Stage, axis: Axis, length: int) -> Stage:
    low, high = Axis(f"{axis.name}0", length), Axis(f"{axis.name}1", axis.extent // length)
    return stage.substituted({axis: low.index + high.index * length})


def aligned(stage: Stage) -> Stage:
    """Lets a reduction or scan share axes with what reads the same row, so it is loaded once."""
    while (changed := next(_alignments(stage), None)) is not None:
        stage = changed
    return _along_scan(stage) if stage.scans else stage


def _alignments(stage: Stage) -> Iterator[Stage]:
    for reduce in stage.reductions:
        if reduce.over <= stage.axes or stage.scans:
            continue
        kin = [other for other in stage.reductions if other.over & reduce.over]
        within = [other for other in stage.reductions if other.axes & reduce.over]
        taken = reduce.over.union(*(r.axes for r in kin), *(r.over for r in within))
        if any(other.over != reduce.over for other in kin):
            continue
        inside = [v for v in values.ordered(reduce.arguments) if isinstance(v, Load)]
        for own, other in itertools.product(inside, stage.loads):
            row = other.index.axes - own.index.axes
            is_row = extent(row) == extent(reduce.over) and taken.isdisjoint(row)
            is_apart = reduce.over <= own.index.axes - other.index.axes
            if own.pointer == other.pointer and is_row and is_apart:
                yield from _onto(stage, reduce, own.index, other.index, row)


def _onto(
    stage: Stage, reduce: Reduce, own: Index, other: Index, row: frozenset[Axis]
) -> Iterator[Stage]:
    mine = {own.stride(axis): axis for axis in sorted(reduce.over)}
    theirs = {other.stride(axis): axis for axis in sorted(row)}
    for one, two in ((mine, theirs), (theirs, mine)):
        for (stride, axis), boundary in itertools.product(one.items(), two):
            if stride > 0:
                yield from (_cut(stage, *cut) for cut in _cut_at(axis, stride, boundary))
    sizes = [{stride: axis.extent for stride, axis in side.items()} for side in (mine, theirs)]
    if sizes[0] == sizes[1] and len(mine) == len(reduce.over):
        renamed = {axis: theirs[stride].index for stride, axis in mine.items()}
        if own.substituted(renamed) == other:
            yield stage.substituted(renamed)


def _along_scan(stage: Stage) -> Stage:
    """Stores follow the scan's own order, which takes a flip after it into its store."""
    scan = stage.scans[0]
    match scan.at.terms:
        case [(Axis() as axis, 1 | -1 as sign)] if axis.extent == scan.along.extent:
            stage = stage.substituted({axis: (scan.along.index - scan.at.constant) * sign})
    if stage.reductions or any(
        s.at != scan.along.index or s.along != scan.along for s in stage.scans
    ):
        raise Unsupported("a scan is not read in its order")
    return stage

"""The few ways of running a region that are worth timing, from its operations and its layout."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kernelopt.engine.loops import rewrites
from kernelopt.engine.loops.functions import with_cheaper_math
from kernelopt.engine.loops.fuse import aligned, fuse
from kernelopt.engine.loops.index import Axis, Excess, extent
from kernelopt.engine.loops.program import Program
from kernelopt.engine.loops.sizes import pinned
from kernelopt.engine.loops.teams import TeamEmitter
from kernelopt.engine.loops.tiling import (
    COALESCED,
    SHORT_RUN,
    VECTOR,
    Dim,
    Layout,
    Tiling,
    is_ragged,
)
from kernelopt.engine.loops.unsplit import unsplit
from kernelopt.engine.loops.values import COMBINE, NotNegative, Reduce, Stage, Unsupported
from kernelopt.engine.loops.vectors import VectorEmitter, accesses
from kernelopt.engine.plan import LaunchPlan, Region, itemsize

LONGEST_UNROLLED = 128
LONGEST_NESTED_UNROLLED = 32
LONGEST_NESTED = 512
MOST_REPEATS = 128  # of a reduction, by outputs that could lie in different programs
SLIDES = (4, 8)
LONGEST_PHASE = 3  # a pooling's stride
MOST_PHASES = 9
VECTOR_BYTES = 16
SHORTEST_WIDENED = 32
LEAST_SAVED_LOADS = 2.0

# So few programs would take so long over such rows that timing them would stall the search.
FEW_ROWS = 16
LONGEST_LONE_ROW = 2**20

FEW_PROGRAMS = 2048
SHORTEST_SPLIT_ROW = 2048
SPLIT_PROGRAMS = 4096
LEAST_CHUNK_ELEMENTS = 16384
MOST_CHUNKS = 2048

SHORTEST_TEAM_ROW = 16384
TEAM_CHUNKS = (2048, 4096, 8192)
LARGEST_TEAM = 128  # so that a team fits on a part of the card, beside other streams' work

# Elements in a block, and in a thread.
Seed = tuple[int, int]
POINTWISE: tuple[Seed, ...] = ((1024, 8), (2048, 8), (4096, 16))
TRANSPOSES: tuple[Seed, ...] = ((1024, 8), (4096, 16), (8192, 16))
WINDOWS: tuple[Seed, ...] = ((256, 1), (512, 2), (512, 4))
PHASES: tuple[Seed, ...] = ((1024, 8), (512, 4), (512, 2))
LOOPED_ROWS: tuple[Seed, ...] = ((1024, 8), (2048, 4), (2048, 16))
WHOLE_ROWS: tuple[Seed, ...] = ((2048, 16), (4096, 32), (8192, 32))
VECTORS: tuple[Seed, ...] = ((128, 1), (256, 2), (512, 4))
POOLED_ROWS: tuple[Seed, ...] = ((128, 2), (256, 2), (512, 4))
MANY_LOADS = 4


@dataclass(frozen=True)
class Schedule:
    description: str
    plans: tuple[LaunchPlan, ...]  # one source, with a few likely configs


def schedules(region: Region) -> list[Schedule]:
    """Likeliest first. Empty if the region's launches cannot be restated as one stage."""
    try:
        region = pinned(region)
        stage = _prepared(region)
        found = [each for way in WAYS for each in _attempt(way, region, stage)]
    except Unsupported:
        return []
    verb = "fused" if len(region.kernels) > 1 else "rewritten"
    unique = {each.plans[0].source: each for each in reversed(found)}
    return [
        replace(s, description=f"{verb} {s.description}") for s in found if s in unique.values()
    ]


def _prepared(region: Region) -> Stage:
    stage = rewrites.without_one_hot_sums(unsplit(fuse(region), SHORTEST_SPLIT_ROW))
    if all(buffer.dtype != "float64" for buffer in region.buffers):
        stage = with_cheaper_math(stage, {b.dtype for b in region.buffers if b.is_output})
    nested = [reduce for reduce in stage.reductions if not reduce.axes <= stage.axes]
    stage = aligned(rewrites.unrolled(stage, _unrollable(nested, LONGEST_NESTED_UNROLLED)))
    layout = Layout(stage)
    if not stage.scans:
        stage = rewrites.joined(stage, layout.runs(layout.order(layout.row)))
        layout = Layout(stage)
    for reduce in stage.reductions:
        is_long = reduce.over != layout.row and extent(reduce.over) > LONGEST_NESTED
        is_inner = reduce.over == layout.row and not reduce.axes <= layout.outer
        if is_long or is_inner or extent(layout.outer - reduce.axes) > MOST_REPEATS:
            raise Unsupported("a reduction would be serial, or be done many times over")
    return stage


def _unrollable(reductions: list[Reduce], longest: int) -> list[Reduce]:
    return [r for r in reductions if r.kind in COMBINE and extent(r.over) <= longest]


Way = Callable[[Region, Stage], Iterator[Schedule]]


def _attempt(way: Way, region: Region, stage: Stage) -> Iterator[Schedule]:
    with contextlib.suppress(Unsupported):
        yield from way(region, stage)


def _schedule(description: str, program: Program, seeds: tuple[Seed, ...]) -> Schedule:
    return Schedule(description, tuple(program.plan(*seed) for seed in seeds))


def _single(region: Region, stage: Stage, tiling: Tiling, description: str) -> Schedule:
    program = Program(region)
    program.add(stage, tiling)
    large = [load for load in stage.loads if stage.axes <= load.axes]
    if len(large) > MANY_LOADS and not tiling.row:
        seeds = WINDOWS
    elif tiling.row:
        seeds = WHOLE_ROWS if tiling.row[-1].mode == "whole" else LOOPED_ROWS
    else:
        seeds = TRANSPOSES if len({walk[:1] for walk in tiling.walks}) > 1 else POINTWISE
    return _schedule(description, program, seeds)


def _as_tiles(region: Region, stage: Stage, manner: str = "") -> Iterator[Schedule]:
    if stage.reductions or stage.scans:
        return
    layout = Layout(stage)
    for tiling in layout.tilings():
        spans = " x ".join(f"{dim.extent:,}" for dim in tiling.tile)
        yield _single(region, stage, tiling, f"{manner}in tiles over {spans}")
    for count in SLIDES:
        if found := _slid(stage, count):
            together, apart = found
            tiling = Layout(together).tilings(apart=apart)[0]
            yield _single(region, together, tiling, f"so that {count} windows share their loads")


def _slid(stage: Stage, count: int) -> tuple[Stage, Dim] | None:
    layout = Layout(stage)
    for axis in layout.order(layout.outer)[1:]:
        if found := rewrites.slid(stage, axis, count):
            together, first = found
            return together, Dim((first,), "program", count)
    return None


def _widest(region: Region, stage: Stage) -> int:
    """How many of its largest input's elements one instruction can load."""
    largest = max(stage.loads, key=lambda load: extent(load.axes))
    return VECTOR_BYTES // max(2, itemsize(region.buffer_of(largest.pointer).dtype))


def _as_vectors(region: Region, stage: Stage) -> Iterator[Schedule]:
    """For windows that lie along the contiguous axis, as in pooling that is not channels-last."""
    stage = rewrites.unrolled(stage, _unrollable(stage.reductions, LONGEST_NESTED_UNROLLED))
    if stage.reductions or stage.scans or stage.in_place or not (stage.loads and stage.axes):
        return
    layout, widest = Layout(stage), _widest(region, stage)
    axis = layout.order(layout.outer)[0]
    moving = [load for load in stage.loads if axis in load.axes]
    places = {(load.pointer, load.index) for load in moving}
    near = {(pointer, index + step) for pointer, index in places for step in range(1, widest + 1)}
    if axis.extent < SHORTEST_WIDENED or places.isdisjoint(near):
        return
    count = widest // math.gcd(widest, *(load.index.stride(axis) for load in moving))
    rest = None
    if axis.extent % count:
        stage, rest = rewrites.parted(stage, axis, axis.extent - axis.extent % count)
        [axis] = stage.axes - layout.outer
    wide, lanes = rewrites.widened(stage, axis, count)
    if len(moving) * count < LEAST_SAVED_LOADS * accesses(wide, widest, lanes):
        return

    def schedule(main: Stage, apart: Dim | None, windows: int) -> Schedule:
        program = Program(region)
        tiling = program.bound(main, Layout(main).tilings(apart=apart)[-1])  # the flat one
        program.add(main, tiling, VectorEmitter(main, tiling, widest).kernel())
        if rest:
            program.add(rest, Layout(rest).tilings()[-1])
        return _schedule(f"with vector loads, for {windows} windows at once", program, VECTORS)

    yield schedule(wide, None, count)
    if found := _slid(wide, SLIDES[0]):
        yield schedule(*found, count * SLIDES[0])


def _as_pooled_rows(region: Region, stage: Stage) -> Iterator[Schedule]:
    """For a norm whose rows are then pooled, so that they are read once."""
    layout = Layout(stage)
    if len(layout.row) != 1 or layout.row <= stage.axes or stage.scans or stage.in_place:
        return
    [row] = layout.row
    reduced = {load.pointer for load in stage.loads if load.index.stride(row) == 1}
    for load, axis in itertools.product(stage.loads, sorted(layout.outer)):
        count = load.index.stride(axis)
        if load.pointer in reduced and count <= VECTOR and count * axis.extent == row.extent:
            pooled = rewrites.along_pooled(stage, row, axis)
            own, program = Layout(pooled), Program(region)
            if whole := own.rows(whole=True):
                tiling = program.bound(pooled, own.tilings(whole)[0])
                emitter = VectorEmitter(pooled, tiling, _widest(region, pooled))
                program.add(pooled, tiling, emitter.kernel())
                yield _schedule("with each row pooled in registers", program, POOLED_ROWS)
            return


def _as_parts(region: Region, stage: Stage) -> Iterator[Schedule]:
    """For aligned rows whose mask ends at an odd place, as over a vocabulary of 50,257 words."""
    if stage.reductions or stage.scans:
        return
    match stage.stores[0].index.terms:
        case ((Axis() as axis, 1), *others) if others and not any(n % VECTOR for _, n in others):
            masks = (v.index for v in stage.values if isinstance(v, NotNegative))
            ends = [mask.constant + 1 for mask in masks if mask.terms == ((axis, -1),)]
            end = min([axis.extent, *ends])
        case _:
            return
    if is_ragged(end):
        program = Program(region)
        for part in rewrites.parted(stage, axis, end - end % VECTOR):
            program.add(part, Layout(part).tilings()[0])
        yield _schedule("in tiles, with the odd end of each row apart", program, POINTWISE)


def _as_phases(region: Region, stage: Stage) -> Iterator[Schedule]:
    short = sorted(axis for axis in stage.axes if axis.extent <= LONGEST_PHASE)
    moved = [axis for axis in short if any(axis in e.axes for e in _clamps(stage))]
    if stage.reductions or stage.scans or not 1 < extent(moved) <= MOST_PHASES:
        return
    if together := rewrites.by_phase(stage, moved):
        about = f"so that {extent(moved)} neighbours share their loads"
        for tiling in Layout(together).tilings():
            program = Program(region)
            program.add(together, tiling)
            yield _schedule(about, program, PHASES)


def _clamps(stage: Stage) -> list[Excess]:
    return [atom for index in stage.indices for atom, _ in index.terms if isinstance(atom, Excess)]


def _as_unrolled(region: Region, stage: Stage) -> Iterator[Schedule]:
    windows = _unrollable(stage.reductions, LONGEST_UNROLLED)
    if windows and windows == stage.reductions and Layout(stage).row.isdisjoint(stage.axes):
        long = [axis for axis in windows[0].over if axis.extent >= COALESCED]
        if not any(load.index.stride(axis) == 1 for load in stage.loads for axis in long):
            yield from _as_tiles(region, rewrites.unrolled(stage, windows), "unrolled, ")


def _as_rows(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    merges = any(reduce.merges for reduce in stage.reductions)
    is_too_few = extent(layout.outer) <= FEW_ROWS and extent(layout.row) > LONGEST_LONE_ROW
    for whole in (True,) if merges or (is_too_few and not stage.scans) else (True, False):
        if layout.row and (row := layout.rows(whole=whole)):
            how = "with each row in registers" if whole else "with a loop over each row"
            for tiling in layout.tilings(row):
                yield _single(region, stage, tiling, how)


def _longest(layout: Layout) -> Axis:
    return max(sorted(layout.row), key=lambda axis: axis.extent)


def _as_split(region: Region, stage: Stage) -> Iterator[Schedule]:
    """For rows that are too few to fill the card, at least if neighbours are read together."""
    layout = Layout(stage)
    if stage.scans or extent(layout.row) < SHORTEST_SPLIT_ROW:
        return
    axis, together = _longest(layout), min(2 * SHORT_RUN, extent(layout.interleaved()))
    programs = -(extent(layout.outer) // -together)
    chunks = min(
        MOST_CHUNKS,
        SPLIT_PROGRAMS // programs,
        together * extent(layout.row) // LEAST_CHUNK_ELEMENTS,
    )
    if programs > FEW_PROGRAMS or chunks < 2:
        return
    length = 1 << (axis.extent // chunks).bit_length()
    if length >= axis.extent:
        return
    program = Program(region)
    order = layout.order(layout.outer)
    for each in rewrites.split(stage, axis, length, order, program.new_scratch):
        own = Layout(each)
        chunk = tuple(own.outer - stage.axes)  # only the launches that reduce chunks have one
        row = (own.rows(whole=not chunk) or own.rows(whole=True)) if own.row else ()
        if row is None:
            raise Unsupported("its states do not fit in a block")
        program.add(each, own.tilings(row, Dim(chunk, "program") if chunk else None)[0])
    yield _schedule("with each row split over several programs", program, LOOPED_ROWS)


def _as_teams(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    is_read_twice = stage.reductions and layout.row <= stage.axes
    if not is_read_twice or stage.in_place or layout.interleaved():
        return
    if extent(layout.row) < SHORTEST_TEAM_ROW or any(
        r.over != layout.row for r in stage.reductions
    ):
        return
    axis = _longest(layout)
    lengths = [n for n in TEAM_CHUNKS if n < axis.extent and extent(layout.row) <= n * LARGEST_TEAM]
    for length in lengths:
        pieces = rewrites.chunked(stage, axis, length)
        row = Dim((pieces.within,), "whole")
        others = [Dim((each,), "program") for each in layout.order(layout.outer)]
        # The row's other axes, such as a group's channels, only make for more chunks.
        team = Dim((pieces.chunk, *sorted(layout.row - {axis})), "program")
        program = Program(region)
        tiling = program.bound(pieces.stage, Tiling((team, *others), (row,), (row,), ()))
        emitter = TeamEmitter(pieces.stage, tiling, program.new_scratch)
        kernel, clearing = emitter.kernel(), emitter.clearing()
        program.add(clearing, Layout(clearing).tilings()[0])
        program.add(pieces.stage, tiling, kernel)
        about = f"so that each row is read once, by programs that each hold {length:,} elements"
        yield _schedule(about, program, ((length, 32), (length, 64)))


WAYS: tuple[Way, ...] = (
    _as_parts,
    _as_phases,
    _as_tiles,
    _as_unrolled,
    _as_vectors,
    _as_pooled_rows,
    _as_rows,
    _as_split,
    _as_teams,
)

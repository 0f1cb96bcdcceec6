"""Ways of running a stage that has no long reduction: pointwise work, copies and windows."""

import math
from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import Program
from kernelopt.engine.codegen.emit.vectors import VectorEmitter, accesses, widest_load
from kernelopt.engine.codegen.ir.index import Axis, Excess, extent
from kernelopt.engine.codegen.ir.tiling import COALESCED, VECTOR, Dim, Layout, is_ragged
from kernelopt.engine.codegen.ir.values import COMBINE, NotNegative, Reduce, Stage
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.seeds import (
    PHASES,
    POINTWISE,
    VECTORS,
    Schedule,
    seeded,
    single,
)
from kernelopt.engine.core.plan import Region

LONGEST_UNROLLED = 128
LONGEST_NESTED_UNROLLED = 32
SLIDES = (4, 8)
LONGEST_PHASE = 3  # a pooling's stride
MOST_PHASES = 9
SHORTEST_WIDENED = 32
LEAST_SAVED_LOADS = 2.0


def as_tiles(region: Region, stage: Stage, manner: str = "") -> Iterator[Schedule]:
    if stage.reductions or stage.scans:
        return
    layout = Layout(stage)
    for tiling in layout.tilings():
        spans = " x ".join(f"{dim.extent:,}" for dim in tiling.tile)
        yield single(region, stage, tiling, f"{manner}in tiles over {spans}")
    for count in SLIDES:
        if found := _slid(stage, count):
            together, apart = found
            tiling = Layout(together).tilings(apart=apart)[0]
            yield single(region, together, tiling, f"so that {count} windows share their loads")


def _slid(stage: Stage, count: int) -> tuple[Stage, Dim] | None:
    layout = Layout(stage)
    for axis in layout.order(layout.outer)[1:]:
        if found := rewrites.slid(stage, axis, count):
            together, first = found
            return together, Dim((first,), "program", count)
    return None


def as_unrolled(region: Region, stage: Stage) -> Iterator[Schedule]:
    windows = unrollable(stage.reductions, LONGEST_UNROLLED)
    if windows and windows == stage.reductions and Layout(stage).row.isdisjoint(stage.axes):
        long = [axis for axis in windows[0].over if axis.extent >= COALESCED]
        if not any(load.index.stride(axis) == 1 for load in stage.loads for axis in long):
            yield from as_tiles(region, rewrites.unrolled(stage, windows), "unrolled, ")


def unrollable(reductions: list[Reduce], longest: int) -> list[Reduce]:
    return [r for r in reductions if r.kind in COMBINE and extent(r.over) <= longest]


def as_vectors(region: Region, stage: Stage) -> Iterator[Schedule]:
    """For windows that lie along the contiguous axis, as in pooling that is not channels-last."""
    stage = rewrites.unrolled(stage, unrollable(stage.reductions, LONGEST_NESTED_UNROLLED))
    if stage.reductions or stage.scans or stage.in_place or not (stage.loads and stage.axes):
        return
    layout, widest = Layout(stage), widest_load(region, stage)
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
        return seeded(f"with vector loads, for {windows} windows at once", program, VECTORS)

    yield schedule(wide, None, count)
    if found := _slid(wide, SLIDES[0]):
        yield schedule(*found, count * SLIDES[0])


def as_parts(region: Region, stage: Stage) -> Iterator[Schedule]:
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
        yield seeded("in tiles, with the odd end of each row apart", program, POINTWISE)


def as_phases(region: Region, stage: Stage) -> Iterator[Schedule]:
    short = sorted(axis for axis in stage.axes if axis.extent <= LONGEST_PHASE)
    moved = [axis for axis in short if any(axis in e.axes for e in _clamps(stage))]
    if stage.reductions or stage.scans or not 1 < extent(moved) <= MOST_PHASES:
        return
    if together := rewrites.by_phase(stage, moved):
        about = f"so that {extent(moved)} neighbours share their loads"
        for tiling in Layout(together).tilings():
            program = Program(region)
            program.add(together, tiling)
            yield seeded(about, program, PHASES)


def _clamps(stage: Stage) -> list[Excess]:
    return [atom for index in stage.indices for atom, _ in index.terms if isinstance(atom, Excess)]

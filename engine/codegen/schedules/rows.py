"""Ways of running a stage that reduces or scans along rows."""

import itertools
from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import Program
from kernelopt.engine.codegen.emit.cooperative import TeamEmitter
from kernelopt.engine.codegen.emit.vectors import VectorEmitter, widest_load
from kernelopt.engine.codegen.ir.index import Axis, extent
from kernelopt.engine.codegen.ir.tiling import SHORT_RUN, VECTOR, Dim, Layout, Tiling
from kernelopt.engine.codegen.ir.values import Stage, Unsupported
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.seeds import (
    LOOPED_ROWS,
    POOLED_ROWS,
    Schedule,
    seeded,
    single,
)
from kernelopt.engine.core.plan import Region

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


def as_rows(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    merges = any(reduce.merges for reduce in stage.reductions)
    is_too_few = extent(layout.outer) <= FEW_ROWS and extent(layout.row) > LONGEST_LONE_ROW
    for whole in (True,) if merges or (is_too_few and not stage.scans) else (True, False):
        if layout.row and (row := layout.rows(whole=whole)):
            how = "with each row in registers" if whole else "with a loop over each row"
            for tiling in layout.tilings(row):
                yield single(region, stage, tiling, how)


def as_pooled_rows(region: Region, stage: Stage) -> Iterator[Schedule]:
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
                emitter = VectorEmitter(pooled, tiling, widest_load(region, pooled))
                program.add(pooled, tiling, emitter.kernel())
                yield seeded("with each row pooled in registers", program, POOLED_ROWS)
            return


def as_split(region: Region, stage: Stage) -> Iterator[Schedule]:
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
    yield seeded("with each row split over several programs", program, LOOPED_ROWS)


def as_teams(region: Region, stage: Stage) -> Iterator[Schedule]:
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
        yield seeded(about, program, ((length, 32), (length, 64)))


def _longest(layout: Layout) -> Axis:
    return max(sorted(layout.row), key=lambda axis: axis.extent)

"""Splits long rows over several programs, when the rows are too few to keep every SM busy."""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import cdiv, extent
from kernelopt.engine.codegen.ir.tiling import SHORT_RUN, Dim, Layout
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.split import split_reductions
from kernelopt.engine.codegen.schedules.schedule import LOOPED_ROWS, Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MIN_ROW = 2048
FEW_PROGRAMS = 2048
TARGET_PROGRAMS = 4096
MIN_CHUNK_ELEMENTS = 16384
MAX_CHUNKS = 2048


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(extent(layout.row) >= MIN_ROW and not stage.scans, "it has no long reduction")
    axis = layout.longest_row_axis
    together = min(2 * SHORT_RUN, extent(layout.find_interleaved()))  # rows that one program reads
    programs, elements = cdiv(extent(layout.outer), together), together * extent(layout.row)
    require(programs <= FEW_PROGRAMS, "its rows fill the GPU already")
    chunks = min(MAX_CHUNKS, TARGET_PROGRAMS // programs, elements // MIN_CHUNK_ELEMENTS)
    require(chunks >= 2, "its chunks would be too small")
    length = 1 << (axis.extent // chunks).bit_length()
    require(length < axis.extent, "one chunk would cover its longest axis")
    across, within = rewrites.make_chunks(axis, length)
    builder, order = PlanBuilder(region), [*layout.order(layout.outer), across]
    position = across.index * length + within.index
    for each in split_reductions(stage, axis, position, order, builder.add_scratch):
        own = Layout(each)
        chunk = tuple(own.outer - stage.axes)  # only the launches that reduce chunks have one
        row = (own.split_row(whole=not chunk) or own.split_row(whole=True)) if own.row else ()
        if row is None:
            raise Unsupported("its states do not fit in a block")
        builder.add_stage(each, own.list_tilings(row, Dim(chunk, "program") if chunk else None)[0])
    yield make_schedule(builder, LOOPED_ROWS, chunk=length)

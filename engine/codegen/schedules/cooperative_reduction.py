"""Spreads a long row over the registers of several programs, so that a norm reads it once."""

from collections.abc import Iterator
from functools import partial

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.cooperative import CooperativeEmitter
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.stage import Stage
from kernelopt.engine.codegen.ir.tiling import Dim, Layout, Tiling
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MIN_ROW = 16384
CHUNKS = (2048, 4096, 8192)
MAX_PROGRAMS = 128  # for one row, so that they fit on the GPU beside other streams' work


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(stage.reductions and layout.row <= stage.axes, "it does not read a reduced row again")
    require(not stage.in_place, "it works in place")
    require(not layout.find_interleaved(), "its rows are interleaved in memory")
    require(extent(layout.row) >= MIN_ROW, "its rows are short")
    require(all(r.over == layout.row for r in stage.reductions), "it reduces over other axes too")
    axis = layout.longest_row_axis
    lengths = [n for n in CHUNKS if n < axis.extent and extent(layout.row) <= n * MAX_PROGRAMS]
    require(lengths, "no chunk size suits its row")
    for length in lengths:
        pieces, chunk, within = rewrites.cut_into_chunks(stage, axis, length)
        builder, row = PlanBuilder(region), Dim((within,), "whole")
        others = [Dim((each,), "program") for each in layout.order(layout.outer)]
        # The row's other axes, such as a group's channels, only make for more chunks.
        chunks = Dim((chunk, *sorted(layout.row - {axis})), "program")
        emitter = partial(CooperativeEmitter, add_scratch=builder.add_scratch)
        builder.add_stage(pieces, Tiling((chunks, *others), (row,), (row,), ()), emitter)
        yield make_schedule(builder, ((length, 32), (length, 64)), chunk=length)

"""Fills a table once for a gather that every sample repeats, such as a relative position bias."""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Layout, Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.values import Gather
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import POINTWISE, Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MIN_USES = 64
DTYPES = ("float32", "float16", "bfloat16")  # which an fp32 table holds exactly
SHORT_ROWS = ((512, 16), (1024, 8), (2048, 16))


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    builder, layout = PlanBuilder(region), Layout(stage)
    axes = layout.outer | layout.row
    gathers = [
        load
        for load in stage.loads
        if isinstance(load, Gather) and region.get_buffer(load.pointer).dtype in DTYPES
        if load.axes <= axes and MIN_USES * extent(load.axes) <= extent(axes)
    ]
    require(gathers and not stage.scans, "it repeats no gather of floats, or has a scan")
    *tables, rest = rewrites.tabulate(stage, gathers, layout.order(axes), builder.add_scratch)
    row = Layout(rest).split_row(whole=True) if layout.row else ()
    if row is None or any(table.reductions for table in tables):
        raise Unsupported("its row does not fit in registers, or a gather's index is a reduction")
    for table in tables:
        builder.add_stage(table, Layout(table).list_tilings()[-1])
    builder.add_stage(rest, Layout(rest).list_tilings(row)[0])
    yield make_schedule(builder, SHORT_ROWS if row else POINTWISE)

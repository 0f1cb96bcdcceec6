"""For a gather that every sample repeats, such as attention's bias by relative position."""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import Program
from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.tiling import Layout
from kernelopt.engine.codegen.ir.values import Gather, Stage
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.seeds import POINTWISE, SHORT_ROWS, Schedule, seeded
from kernelopt.engine.core.plan import Region

LEAST_USES = 64
TYPES = ("float32", "float16", "bfloat16")  # which an fp32 table holds exactly


def as_tabulated(region: Region, stage: Stage) -> Iterator[Schedule]:
    program, layout = Program(region), Layout(stage)
    axes = layout.outer | layout.row
    gathers = [
        load
        for load in stage.loads
        if isinstance(load, Gather) and region.get_buffer(load.pointer).dtype in TYPES
        if load.axes <= axes and LEAST_USES * extent(load.axes) <= extent(axes)
    ]
    if not gathers or stage.scans:
        return
    *tables, rest = rewrites.tabulated(stage, gathers, layout.order(axes), program.new_scratch)
    row = Layout(rest).rows(whole=True) if layout.row else ()
    if row is None or any(table.reductions for table in tables):
        return
    for table in tables:
        program.add(table, Layout(table).tilings()[-1])
    program.add(rest, Layout(rest).tilings(row)[0])
    yield seeded("with a repeated gather made once", program, SHORT_ROWS if row else POINTWISE)

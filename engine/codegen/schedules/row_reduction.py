"""Reduces or scans each row in one program, with the row in registers (persistent) or in a loop."""

from collections.abc import Iterator

from kernelopt.engine.codegen.ir import Layout, Stage, require
from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.schedules.schedule import Schedule, schedule_stage
from kernelopt.engine.core.plan import Region

# So few programs would take so long over such rows that timing them would stall the search.
FEW_ROWS = 16
MAX_LONE_ROW = 2**20
INTERLEAVED_ROWS = 32  # that one program takes together, to read whole cache lines


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(layout.row, "it has no reduction or scan")
    merges = any(reduce.merges for reduce in stage.reductions)
    together = min(INTERLEAVED_ROWS, extent(layout.find_interleaved()))
    programs, elements = extent(layout.outer) // together, extent(layout.row) * together
    is_too_few = programs <= FEW_ROWS and elements > MAX_LONE_ROW
    modes = (True,) if merges or (is_too_few and not stage.scans) else (True, False)
    rows = {whole: row for whole in modes if (row := layout.split_row(whole=whole))}
    require(rows, "its row does not fit in registers, and a loop does not suit it")
    for whole, row in rows.items():
        for tiling in layout.list_tilings(row):
            yield schedule_stage(region, stage, tiling, persistent=whole)

"""Holds a norm's row in registers while it is pooled, so that the row is read once."""

import itertools
from collections.abc import Iterator
from functools import partial

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.vectors import VectorEmitter, choose_vector_width
from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.tiling import VECTOR, Layout
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import Schedule, make_schedule
from kernelopt.engine.core.plan import Region

CONFIGS = ((128, 2), (256, 2), (512, 4))


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(len(layout.row) == 1 and not layout.row <= stage.axes, "it reduces no row away")
    require(not (stage.scans or stage.in_place), "it has a scan, or works in place")
    [row] = layout.row
    reduced = {load.pointer for load in stage.loads if load.index.stride(row) == 1}
    for load, axis in itertools.product(stage.loads, sorted(layout.outer)):
        count = load.index.stride(axis)
        if load.pointer in reduced and count <= VECTOR and count * axis.extent == row.extent:
            break
    else:
        raise Unsupported("its row is not pooled")
    pooled = rewrites.reduce_by_windows(stage, row, axis)
    layout, builder = Layout(pooled), PlanBuilder(region)
    if not (whole := layout.split_row(whole=True)):
        raise Unsupported("its row does not fit in registers")
    emitter = partial(VectorEmitter, max_width=choose_vector_width(region, pooled))
    builder.add_stage(pooled, layout.list_tilings(whole)[0], emitter)
    yield make_schedule(builder, CONFIGS)

"""Loads windows along the contiguous axis as vectors, as in pooling that is not channels-last."""

import math
from collections.abc import Iterator
from functools import partial

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.vectors import VectorEmitter, choose_vector_width, count_accesses
from kernelopt.engine.codegen.ir import Dim, Layout, Stage, require
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules import pointwise_tiles
from kernelopt.engine.codegen.schedules.schedule import Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MIN_AXIS = 32
MIN_SAVED_LOADS = 2.0
CONFIGS = ((128, 1), (256, 2), (512, 4))


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    windows = rewrites.find_unrollable(stage.reductions, rewrites.SMALL_WINDOW)
    stage = rewrites.unroll(stage, windows)
    require(stage.is_pointwise and not stage.in_place, "it reduces, scans or works in place")
    require(stage.loads and stage.axes, "it has no load or no axis")
    layout, width = Layout(stage), choose_vector_width(region, stage)
    axis = layout.order(layout.outer)[0]
    moving = [load for load in stage.loads if axis in load.axes]
    places = {(load.pointer, load.index) for load in moving}
    near = {(pointer, index + step) for pointer, index in places for step in range(1, width + 1)}
    require(axis.extent >= MIN_AXIS and places & near, "no window lies along a long, fast axis")
    count = width // math.gcd(width, *(load.index.stride(axis) for load in moving))
    tail = None
    if axis.extent % count:
        stage, tail = rewrites.peel(stage, axis, axis.extent - axis.extent % count)
        [axis] = stage.axes - layout.outer
    wide, lanes = rewrites.vectorize(stage, axis, count)
    accesses = count_accesses(wide, width, lanes)
    require(len(moving) * count >= MIN_SAVED_LOADS * accesses, "vectors would save too few loads")

    def schedule(main: Stage, apart: Dim | None, windows: int) -> Schedule:
        builder, flat = PlanBuilder(region), Layout(main).list_tilings(apart=apart)[-1]
        builder.add_stage(main, flat, partial(VectorEmitter, max_width=width))
        if tail:
            builder.add_stage(tail, Layout(tail).list_tilings()[-1])
        return make_schedule(builder, CONFIGS, windows=windows)

    yield schedule(wide, None, count)
    rows = pointwise_tiles.WINDOW_COUNTS[0]
    if found := pointwise_tiles.share_window_loads(wide, rows):
        yield schedule(*found, count * rows)

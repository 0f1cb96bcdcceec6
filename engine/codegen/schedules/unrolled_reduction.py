"""Unrolls short reductions, such as a pooling's windows, and tiles the rest as pointwise work."""

from collections.abc import Iterator

from kernelopt.engine.codegen.ir import Stage, require
from kernelopt.engine.codegen.ir.tiling import COALESCED, Layout
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules import pointwise_tiles
from kernelopt.engine.codegen.schedules.schedule import Schedule
from kernelopt.engine.core.plan import Region

MAX_LENGTH = 128


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    windows = rewrites.find_unrollable(stage.reductions, MAX_LENGTH)
    require(windows and windows == stage.reductions, "it has no reduction, or one is too complex")
    require(Layout(stage).row.isdisjoint(stage.axes), "it stores along the axis that it reduces")
    long = [axis for axis in windows[0].over if axis.extent >= COALESCED]
    is_contiguous = any(load.index.stride(axis) == 1 for load in stage.loads for axis in long)
    require(not is_contiguous, "its rows are contiguous, so unrolled loads would not coalesce")
    yield from pointwise_tiles.apply(region, rewrites.unroll(stage, windows))

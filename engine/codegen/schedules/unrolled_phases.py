"""Computes a pooling gradient's outputs within one stride together, so that they share loads."""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Layout, Stage, require
from kernelopt.engine.codegen.ir.index import PositivePart, extent
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MAX_STRIDE = 3
MAX_PHASES = 9
CONFIGS = ((1024, 8), (512, 4), (512, 2))


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    require(stage.is_pointwise, "it has a reduction or a scan")
    atoms = (atom for index in stage.indices for atom, _ in index.terms)
    clamped = {axis for atom in atoms if isinstance(atom, PositivePart) for axis in atom.axes}
    axes = sorted(axis for axis in stage.axes & clamped if axis.extent <= MAX_STRIDE)
    require(1 < extent(axes) <= MAX_PHASES, "it clamps no short axes, or too many")
    moving = sum(not load.axes.isdisjoint(axes) for load in stage.loads)
    require(moving and not stage.in_place, "no load moves with its phases, or it works in place")
    together = rewrites.replicate(stage, rewrites.list_points(axes))
    shared = len(together.loads) - (len(stage.loads) - moving)
    require(moving * extent(axes) >= rewrites.MIN_SHARED_LOADS * shared, "too few loads are shared")
    for tiling in Layout(together).list_tilings():
        builder = PlanBuilder(region)
        builder.add_stage(together, tiling)
        yield make_schedule(builder, CONFIGS, phases=extent(axes), extents=tiling.extents)

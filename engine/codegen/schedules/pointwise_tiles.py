"""Tiles pointwise work, copies and windows, so that every large access is coalesced."""

from collections.abc import Iterator

from kernelopt.engine.codegen.ir import Axis, Dim, Layout, Stage, require
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import Schedule, schedule_stage
from kernelopt.engine.core.plan import Region

WINDOW_COUNTS = (4, 8)  # how many overlapping windows one lane computes


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    require(stage.is_pointwise, "it has a reduction or a scan")
    for tiling in Layout(stage).list_tilings():
        yield schedule_stage(region, stage, tiling)
    for count in WINDOW_COUNTS:
        if found := share_window_loads(stage, count):
            together, apart = found
            tiling = Layout(together).list_tilings(apart=apart)[0]
            yield schedule_stage(region, together, tiling, windows=count)


def share_window_loads(stage: Stage, count: int) -> tuple[Stage, Dim] | None:
    """Compute `count` windows at once along a slow axis. Also return that axis's dimension."""
    layout = Layout(stage)
    for axis in layout.order(layout.outer)[1:] if not stage.in_place else ():
        first = Axis(f"{axis.name}w", axis.extent - count + 1)
        moving = [load for load in stage.loads if axis in load.axes]
        # A cheap prefilter: loads are shared only between places that differ by a constant.
        if first.extent < 2 or len({(x.pointer, x.index.terms) for x in moving}) == len(moving):
            continue
        together = rewrites.replicate(stage, ({axis: first.index + at} for at in range(count)))
        shared = sum(first in load.axes for load in together.loads)
        if len(moving) * count >= rewrites.MIN_SHARED_LOADS * shared:
            return together, Dim((first,), "program", count)
    return None

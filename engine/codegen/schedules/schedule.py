"""A schedule, and the default configs that its tuning starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.codegen.emit.builder import BlockConfig, PlanBuilder
from kernelopt.engine.codegen.ir import Stage, Tiling
from kernelopt.engine.core.plan import LaunchPlan, Region

# Each is the number of elements in a tile, and in a thread.
POINTWISE = ((1024, 8), (2048, 8), (4096, 16))
TRANSPOSES = ((1024, 8), (4096, 16), (8192, 16))
WINDOWS = ((256, 1), (512, 2), (512, 4))
LOOPED_ROWS = ((1024, 8), (2048, 4), (2048, 16))
PERSISTENT_ROWS = ((2048, 16), (4096, 32), (8192, 32))
MANY_LOADS = 4


@dataclass(frozen=True)
class Schedule:
    """A schedule is one source for a region, with a plan for each of its default configs."""

    plans: tuple[LaunchPlan, ...]
    parameters: dict[str, Any]  # what sets it apart from the rule's other schedules
    rule: str = ""  # which `find_schedules` fills in


def make_schedule(
    builder: PlanBuilder, configs: Sequence[BlockConfig], **parameters: Any
) -> Schedule:
    """Return the schedule of the builder's launches."""
    return Schedule(tuple(map(builder.build, configs)), parameters)


def schedule_stage(region: Region, stage: Stage, tiling: Tiling, **parameters: Any) -> Schedule:
    """Return the schedule that launches one stage, with the default configs that suit it."""
    builder = PlanBuilder(region)
    builder.add_stage(stage, tiling)
    if tiling.row:
        configs = PERSISTENT_ROWS if tiling.row[-1].mode == "whole" else LOOPED_ROWS
    elif sum(stage.axes <= load.axes for load in stage.loads) > MANY_LOADS:
        configs = WINDOWS
    else:
        configs = TRANSPOSES if len({walk[:1] for walk in tiling.walks}) > 1 else POINTWISE
    return make_schedule(builder, configs, **parameters, extents=tiling.extents)

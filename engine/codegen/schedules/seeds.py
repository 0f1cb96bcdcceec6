"""A schedule, and the configs that its search starts from."""

from dataclasses import dataclass

from kernelopt.engine.codegen.emit.builder import Program
from kernelopt.engine.codegen.ir.tiling import Tiling
from kernelopt.engine.codegen.ir.values import Stage
from kernelopt.engine.core.plan import LaunchPlan, Region

# Elements in a block, and in a thread.
Seed = tuple[int, int]
POINTWISE: tuple[Seed, ...] = ((1024, 8), (2048, 8), (4096, 16))
TRANSPOSES: tuple[Seed, ...] = ((1024, 8), (4096, 16), (8192, 16))
WINDOWS: tuple[Seed, ...] = ((256, 1), (512, 2), (512, 4))
PHASES: tuple[Seed, ...] = ((1024, 8), (512, 4), (512, 2))
LOOPED_ROWS: tuple[Seed, ...] = ((1024, 8), (2048, 4), (2048, 16))
WHOLE_ROWS: tuple[Seed, ...] = ((2048, 16), (4096, 32), (8192, 32))
SHORT_ROWS: tuple[Seed, ...] = ((512, 16), (1024, 8), (2048, 16))
VECTORS: tuple[Seed, ...] = ((128, 1), (256, 2), (512, 4))
POOLED_ROWS: tuple[Seed, ...] = ((128, 2), (256, 2), (512, 4))
MANY_LOADS = 4


@dataclass(frozen=True)
class Schedule:
    description: str
    plans: tuple[LaunchPlan, ...]  # one source, with a few likely configs


def seeded(description: str, program: Program, seeds: tuple[Seed, ...]) -> Schedule:
    return Schedule(description, tuple(program.plan(*seed) for seed in seeds))


def single(region: Region, stage: Stage, tiling: Tiling, description: str) -> Schedule:
    program = Program(region)
    program.add(stage, tiling)
    large = [load for load in stage.loads if stage.axes <= load.axes]
    if len(large) > MANY_LOADS and not tiling.row:
        seeds = WINDOWS
    elif tiling.row:
        seeds = WHOLE_ROWS if tiling.row[-1].mode == "whole" else LOOPED_ROWS
    else:
        seeds = TRANSPOSES if len({walk[:1] for walk in tiling.walks}) > 1 else POINTWISE
    return seeded(description, program, seeds)

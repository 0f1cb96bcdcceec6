"""Reduces down the columns of a tall matrix, as a norm over a channels-last tensor does.

The columns are the channels, and the lines are the pixels. A program reads whole cache lines and
keeps a state for each channel, so a group's channels meet only when the states are merged. All
programs move through memory together, from its end to its start. So they begin with what the
launch before them left in L2, and end with what the launch after them reads first.
"""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Axis, Dim, Layout, Stage, Tiling, Unsupported, require
from kernelopt.engine.codegen.ir.index import cdiv, extent, flatten
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.split import split_reductions
from kernelopt.engine.codegen.schedules.schedule import Schedule
from kernelopt.engine.core.plan import Region

MIN_ROW = 2048
MAX_GROUP = 128  # neighboring columns that belong to one row
WIDTH = 64  # columns in a tile, which is a cache line in 16 bits
PROGRAMS = 512  # few enough to be resident all at once, so that no last wave runs alone
MIN_ROUNDS = 4
MAX_STAGES = 5
MAX_BUFFERS = 12  # tiles in the pipeline, which then fit in 48 KiB of shared memory
# For each launch, the number of elements in a tile and in a thread.
REDUCING, MERGING, APPLYING = (1024, 8), (256, 4), (2048, 16)


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(extent(layout.row) >= MIN_ROW and not stage.scans, "it has no long reduction")
    require(between := layout.find_interleaved(), "its rows are not interleaved in memory")
    axes = layout.order(layout.row | layout.outer)
    columns = Dim(tuple(axes[: axes.index(between[-1]) + 1]), "block", limit=WIDTH)
    group = [axis for axis in columns.axes if axis in layout.row]
    require(extent(group) <= MAX_GROUP, "long runs of its rows are contiguous")
    slower = [axis for axis in axes if axis not in columns.axes]
    stage, pixels = rewrites.join(stage, [axis for axis in slower if axis in layout.row])
    images = [Dim((axis,), "program") for axis in slower if axis in layout.outer]

    height = REDUCING[0] // columns.max_block
    strips = cdiv(columns.extent, WIDTH) * extent(dim.axes[0] for dim in images)
    count = cdiv(pixels.extent, height * max(1, PROGRAMS // strips))
    lines, rounds = Axis("line", height), Axis("round", max(MIN_ROUNDS, count))
    chunks = Axis("chunk", cdiv(pixels.extent, extent([lines, rounds])))
    require(chunks.extent > 1, "its columns fill the GPU already, or are short")
    backwards = rounds.index * -1 + rounds.highest
    position = flatten([lines, chunks, rounds]).substitute({rounds: backwards})

    builder, order = PlanBuilder(region), [chunks, *group, *layout.order(layout.outer)]
    for each in split_reductions(stage, pixels, position, order, builder.add_scratch):
        if chunks in each.axes:
            loads = max(1, sum(lines in load.axes for load in each.loads))
            stages = min(MAX_STAGES, 1 + MAX_BUFFERS // loads)
            loop = Dim((lines, rounds), "loop", limit=height, stages=stages)
            grid, tile = (columns, Dim((chunks,), "program"), *images), (loop, columns)
            builder.add_stage(each, Tiling(grid, (loop,), tile, (tile[::-1],)), config=REDUCING)
        elif pixels in each.axes:
            tile = (Dim((pixels,), "block"), columns)
            tiling = Tiling((*tile[::-1], *images), (), tile, (tile[::-1],))
            builder.add_stage(each, tiling, config=APPLYING)
        else:
            builder.add_stage(each, _tile_merge(each), config=MERGING)
    yield Schedule((builder.build(),), {})


def _tile_merge(stage: Stage) -> Tiling:
    layout = Layout(stage)
    if not (row := layout.split_row(whole=True)):
        raise Unsupported("its states do not fit in a block")
    return layout.list_tilings(row)[0]

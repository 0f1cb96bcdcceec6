"""The few ways of running a region that are worth timing, from its operations and its layout."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.ir.tiling import Layout
from kernelopt.engine.codegen.ir.values import Stage, Unsupported
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.activations import with_cheaper_math
from kernelopt.engine.codegen.passes.dynamic_sizes import pinned
from kernelopt.engine.codegen.passes.fuse import aligned, fuse
from kernelopt.engine.codegen.passes.unsplit import unsplit
from kernelopt.engine.codegen.schedules import rows, tables, tiles
from kernelopt.engine.codegen.schedules.seeds import Schedule
from kernelopt.engine.core.plan import Region

LONGEST_NESTED = 512
MOST_REPEATS = 128  # of a reduction, by outputs that could lie in different programs

Way = Callable[[Region, Stage], Iterator[Schedule]]
WAYS: tuple[Way, ...] = (
    tables.as_tabulated,
    tiles.as_parts,
    tiles.as_phases,
    tiles.as_tiles,
    tiles.as_unrolled,
    tiles.as_vectors,
    rows.as_pooled_rows,
    rows.as_rows,
    rows.as_split,
    rows.as_teams,
)


def schedules(region: Region) -> list[Schedule]:
    """Likeliest first. Empty if the region's launches cannot be restated as one stage."""
    try:
        region = pinned(region)
        stage = _prepared(region)
        found = [each for way in WAYS for each in _attempt(way, region, stage)]
    except Unsupported:
        return []
    verb = "fused" if len(region.kernels) > 1 else "rewritten"
    unique = {each.plans[0].source: each for each in reversed(found)}
    return [
        replace(s, description=f"{verb} {s.description}") for s in found if s in unique.values()
    ]


def _prepared(region: Region) -> Stage:
    stage = rewrites.without_one_hot_sums(unsplit(fuse(region), rows.SHORTEST_SPLIT_ROW))
    if all(buffer.dtype != "float64" for buffer in region.buffers):
        stage = with_cheaper_math(stage, {b.dtype for b in region.buffers if b.is_output})
    nested = [reduce for reduce in stage.reductions if not reduce.axes <= stage.axes]
    windows = tiles.unrollable(nested, tiles.LONGEST_NESTED_UNROLLED)
    stage = aligned(rewrites.unrolled(stage, windows))
    layout = Layout(stage)
    if not stage.scans:
        stage = rewrites.joined(stage, layout.runs(layout.order(layout.row)))
        layout = Layout(stage)
    for reduce in stage.reductions:
        is_long = reduce.over != layout.row and extent(reduce.over) > LONGEST_NESTED
        is_inner = reduce.over == layout.row and not reduce.axes <= layout.outer
        if is_long or is_inner or extent(layout.outer - reduce.axes) > MOST_REPEATS:
            raise Unsupported("a reduction would be serial, or be done many times over")
    return stage


def _attempt(way: Way, region: Region, stage: Stage) -> Iterator[Schedule]:
    with contextlib.suppress(Unsupported):
        yield from way(region, stage)

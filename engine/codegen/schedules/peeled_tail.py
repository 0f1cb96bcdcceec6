"""Peels the odd end off aligned rows, as of 50,257 logits, so that the rest is vectorized."""

from collections.abc import Iterator

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Axis, Stage, Unsupported, require
from kernelopt.engine.codegen.ir.tiling import VECTOR, Layout, is_ragged
from kernelopt.engine.codegen.ir.values import NotNegative
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import POINTWISE, Schedule, make_schedule
from kernelopt.engine.core.plan import Region


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    require(stage.is_pointwise, "it has a reduction or a scan")
    match stage.stores[0].index.terms:
        case ((Axis() as axis, 1), *others) if others and not any(n % VECTOR for _, n in others):
            masks = (v.index for v in stage.nodes if isinstance(v, NotNegative))
            ends = [mask.constant + 1 for mask in masks if mask.terms == ((axis, -1),)]
            end = min([axis.extent, *ends])
        case _:
            raise Unsupported("it does not store aligned rows")
    require(is_ragged(end), "its rows are short, or end on a whole vector")
    builder = PlanBuilder(region)
    for part in rewrites.peel(stage, axis, end - end % VECTOR):
        builder.add_stage(part, Layout(part).list_tilings()[0])
    yield make_schedule(builder, POINTWISE)

"""Schedule rules, which lay a region's fused stage out over programs, blocks and loops.

To add a rule, write one module in this package, and add its name to `RULES`. The module defines
`apply(region: Region, stage: Stage) -> Iterator[Schedule]`. It yields the schedules that are worth
timing, or raises `Unsupported` with the reason, which `--verbose` shows. Keyword arguments become
the recipe's parameters, and must be JSON data. The gates check whatever it yields.
docs/architecture.md has an example, the terms of the IR, and how to test a rule.
"""

import importlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kernelopt.engine.codegen.ir import Layout, Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import extent
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.activations import use_fast_math
from kernelopt.engine.codegen.passes.dynamic_sizes import pin_sizes
from kernelopt.engine.codegen.passes.fuse import align_reductions, fuse, remove_divisions
from kernelopt.engine.codegen.passes.unsplit import unsplit
from kernelopt.engine.codegen.schedules import split_reduction
from kernelopt.engine.codegen.schedules.schedule import Schedule
from kernelopt.engine.core.plan import Region

log = logging.getLogger(__name__)

# Likeliest first. Without a GPU, only a region's first schedule is tried.
RULES = (
    "gather_table",
    "peeled_tail",
    "unrolled_phases",
    "pointwise_tiles",
    "unrolled_reduction",
    "vector_loads",
    "pooled_reduction",
    "column_reduction",
    "row_reduction",
    "split_reduction",
    "cooperative_reduction",
)

MAX_NESTED_LENGTH = 512
MAX_REPEATS = 128  # of a reduction, by outputs that could lie in different programs


def list_rule_names() -> list[str]:
    return [module.replace("_", "-") for module in RULES]


def find_schedules(region: Region, only: str | None = None) -> list[Schedule]:
    """Return the region's schedules, likeliest first. Of those with one code, the first stays."""
    kernels = " + ".join(region.kernels)
    try:
        region = pin_sizes(region)
        stage = _prepare(region)
    except Unsupported as reason:
        log.debug("no schedule rule was tried on %s: %s", kernels, reason)
        return []
    found: dict[str, Schedule] = {}
    for rule in [only] if only else list_rule_names():
        module, before = rule.replace("-", "_"), len(found)
        try:
            made = importlib.import_module(f"{__name__}.{module}").apply(region, stage)
            for schedule in _number_variants(made):
                found.setdefault(schedule.plans[0].code, replace(schedule, rule=rule))
        except Unsupported as reason:
            log.debug("rule %s skipped %s: %s", rule, kernels, reason)
            if len(found) == before:
                continue
        log.debug("rule %s gave %s %d new schedules", rule, kernels, len(found) - before)
    return list(found.values())


def _number_variants(schedules: Iterable[Schedule]) -> Iterator[Schedule]:
    """Tell apart a rule's schedules that have equal parameters, so that a recipe names one."""
    seen: list[object] = []
    for schedule in schedules:
        variant = {"variant": count} if (count := seen.count(schedule.parameters)) else {}
        seen.append(schedule.parameters)
        yield replace(schedule, parameters=schedule.parameters | variant)


def _prepare(region: Region) -> Stage:
    """Fuse the region into one stage, and apply the passes that every rule wants."""
    stage = remove_divisions(unsplit(fuse(region), split_reduction.MIN_ROW))
    stage = use_fast_math(rewrites.remove_one_hot_sums(stage), region.buffers)
    nested = [reduce for reduce in stage.reductions if not reduce.axes <= stage.axes]
    stage = rewrites.unroll(stage, rewrites.find_unrollable(nested, rewrites.SMALL_WINDOW))
    stage = align_reductions(stage)
    layout = Layout(stage)
    if not stage.scans:
        stage = rewrites.collapse(stage, layout.group_runs(layout.order(layout.row)))
        layout = Layout(stage)
    for reduce in stage.reductions:
        is_long = reduce.over != layout.row and extent(reduce.over) > MAX_NESTED_LENGTH
        is_inner = reduce.over == layout.row and not reduce.axes <= layout.outer
        require(not (is_long or is_inner), "a reduction would be serial")
        require(extent(layout.outer - reduce.axes) <= MAX_REPEATS, "a reduction would be repeated")
    return stage

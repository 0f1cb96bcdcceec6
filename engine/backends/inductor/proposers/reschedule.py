"""Fuses a region's launches and lays them out anew, with the rules in `codegen.schedules`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.recipes import make_candidate
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.types import Recipe

NAME = "reschedule"
MAX_INTERPRETED_BLOCK = 4096


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    yield list_candidates(tuner, only=tuner.context.settings.schedule)


def list_candidates(tuner: RegionTuner, only: str | None) -> list[Candidate]:
    """Return the schedules of one rule or of all, each with its default configs."""
    found = find_schedules(tuner.site.region, only)
    fused = {"fused": len(tuner.site.kernels) > 1}
    return [
        make_candidate(plan, Recipe(NAME, each.rule, fused | each.parameters))
        for each in (found if tuner.has_gpu else found[:1])  # the likeliest stands for them all
        for plan in (each.plans if tuner.has_gpu else [resize_for_interpreter(each.plans[0])])
    ]


def resize_for_interpreter(plan: LaunchPlan) -> LaunchPlan:
    """Return the plan with large blocks, yet two to an axis. The interpreter pays per program."""
    steps = []
    for step in plan.steps:
        sizes = {block: max(1, largest // 2) for block, largest in step.tunable.items()}
        while math.prod(sizes.values()) > MAX_INTERPRETED_BLOCK:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        steps.append(step.configure(sizes, num_warps=16))
    return replace(plan, steps=tuple(steps))

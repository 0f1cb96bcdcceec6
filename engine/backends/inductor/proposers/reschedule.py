"""Fuses a region's launches and lays them out anew, with the compiler in `loops`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.configs import described
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Step

NAME = "reschedule"
LARGEST_INTERPRETED_BLOCK = 4096


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    found = find_schedules(tuner.site.region)
    if tuner.has_gpu:
        plans = [(schedule, plan) for schedule in found for plan in schedule.plans]
    else:  # nothing can be ranked, so the likeliest stands for them all
        plans = [(schedule, resize_for_interpreter(schedule.plans[0])) for schedule in found[:1]]
    yield [Candidate(plan, NAME, described(each.rule, plan)) for each, plan in plans]


def resize_for_interpreter(plan: LaunchPlan) -> LaunchPlan:
    """The interpreter's cost is per program, so blocks are large, yet two to an axis."""

    def enlarged(step: Step) -> Step:
        sizes = {block: max(1, largest // 2) for block, largest in step.tunable.items()}
        while math.prod(sizes.values()) > LARGEST_INTERPRETED_BLOCK:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        options = {**step.options, "num_warps": 16}
        return replace(step, constants={**step.constants, **sizes}, options=options)

    return replace(plan, steps=tuple(map(enlarged, plan.steps)))

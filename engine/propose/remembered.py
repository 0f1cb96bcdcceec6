"""Starts from what won before: the plan for the same region, and its config for other sizes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine import codec
from kernelopt.engine.memory import Memory, Remembered, Topic
from kernelopt.engine.plan import Candidate, LaunchPlan
from kernelopt.engine.propose.configs import described, leaders
from kernelopt.engine.study import Study, Winner
from kernelopt.engine.types import Environment

AS_FAST_AS_BEFORE = 0.97


def remember(memory: Memory, environment: Environment, winners: Sequence[Winner]) -> None:
    for winner in winners:
        candidate = winner.candidate
        speedup = winner.baseline_ms / winner.time_ms if winner.time_ms else None
        payload = codec.encode(candidate.plan)
        known = Remembered(
            winner.region.id, payload, candidate.proposer, candidate.description, speedup
        )
        memory.remember(Topic("model", winner.region.family, environment.gpu), known)


def _recalled(study: Study) -> Iterator[tuple[Remembered, LaunchPlan]]:
    for known in study.recall().winners:
        with contextlib.suppress(codec.DecodeError):
            yield known, codec.decode(LaunchPlan, known.payload)


def same_region(study: Study) -> Iterator[Sequence[Candidate]]:
    for known, plan in _recalled(study):
        if known.case == study.region.id:
            yield [Candidate(plan, known.proposer, known.description)]
            if known.speedup and study.speedup() >= AS_FAST_AS_BEFORE * known.speedup:
                study.settle()


def other_sizes(study: Study) -> Iterator[Sequence[Candidate]]:
    yield [
        Candidate(plan, start.proposer, described(start.description, plan))
        for start in leaders(study)
        for _, earlier in _recalled(study)
        if (plan := _with_configs_of(earlier, start.plan))
    ]


def _with_configs_of(earlier: LaunchPlan, plan: LaunchPlan) -> LaunchPlan | None:
    if [set(step.tunable) for step in earlier.steps] != [set(s.tunable) for s in plan.steps]:
        return None
    steps = []
    for old, step in zip(earlier.steps, plan.steps, strict=True):
        blocks = {b: min(int(old.constants[b] or 1), most) for b, most in step.tunable.items()}
        options = {**step.options, "num_warps": old.options["num_warps"]}
        steps.append(replace(step, constants={**step.constants, **blocks}, options=options))
    return replace(plan, steps=tuple(steps))

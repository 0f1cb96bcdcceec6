"""Starts from what won before: the plan for the same region, and its config for other sizes."""

import contextlib
from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.inductor.proposers.configs import with_configs_from
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.types import Environment
from kernelopt.engine.search.study import Study, Winner
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey, TuningCache

AS_FAST_AS_BEFORE = 0.97


def remember(memory: TuningCache, environment: Environment, winners: Sequence[Winner]) -> None:
    for winner in winners:
        candidate = winner.candidate
        speedup = winner.baseline_ms / winner.time_ms if winner.time_ms else None
        payload = codec.encode(candidate.plan)
        known = CachedWinner(
            winner.region.id, payload, candidate.proposer, candidate.description, speedup
        )
        memory.add_winner(CacheKey("model", winner.region.family, environment.gpu), known)


def _recalled(study: Study) -> Iterator[tuple[CachedWinner, LaunchPlan]]:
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
    yield [each for _, earlier in _recalled(study) for each in with_configs_from(earlier, study)]

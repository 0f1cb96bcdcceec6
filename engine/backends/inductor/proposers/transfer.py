"""Warm starts that give a region's kernels the configs that won at other sizes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers import reschedule
from kernelopt.engine.backends.inductor.proposers.configs import (
    CLEAR_WIN,
    LARGE_SHARE,
    find_leaders,
)
from kernelopt.engine.backends.inductor.proposers.recipes import retune
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.schedules import list_rule_names
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.search import warm_start

AS_CLOSE = 1.05  # to its roofline, as the first of its family came


def list_family(tuner: RegionTuner) -> Iterator[RegionTuner]:
    """Yield this run's earlier searches of regions with the same operations."""
    alike = (it for it in tuner.earlier if it.site.region.family == tuner.site.region.family)
    return (it for it in alike if it.site.time_ms and it.ranking())


def does_as_well(tuner: RegionTuner, first: RegionTuner) -> bool:
    """Tell whether a region with little left to gain is as close to its roofline as the first."""
    is_as_close = tuner.roofline_ratio() <= AS_CLOSE * first.roofline_ratio()
    return is_as_close and tuner.share_left() < LARGE_SHARE


def same_rule(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Try first the schedule rule that won in the family. A small kernel may need no other."""
    if not (first := next(list_family(tuner), None)):
        return
    best, _ = first.ranking()[0]
    if best.recipe.rule in list_rule_names():  # a cached winner's may be unknown, or gone
        defaults = reschedule.list_candidates(tuner, only=best.recipe.rule)
        sources = {each.plan.code: each for each in defaults}.values()
        yield [*defaults, *_copy_configs(best.plan, sources)]
        if tuner.speedup() >= CLEAR_WIN:
            _stop_if_as_good(tuner, first)


def from_family(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Start from this run's first region of the family. A small kernel may end its search there."""
    if first := next(list_family(tuner), None):
        yield list(_copy_configs(first.ranking()[0][0].plan, find_leaders(tuner)))
        _stop_if_as_good(tuner, first)


def _stop_if_as_good(tuner: RegionTuner, first: RegionTuner) -> None:
    if does_as_well(tuner, first):
        tuner.stop("it is as close to the roofline as the first of its family")


def from_other_sizes(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Start from the family's winners in the tuning cache."""
    cached = warm_start.load(tuner)
    yield [each for _, won in cached for each in _copy_configs(won.plan, find_leaders(tuner))]


def _copy_configs(earlier: LaunchPlan, starts: Iterable[Candidate]) -> Iterator[Candidate]:
    for start in starts:
        if [set(s.tunable) for s in earlier.steps] != [set(s.tunable) for s in start.plan.steps]:
            continue
        steps = []
        for old, step in zip(earlier.steps, start.plan.steps, strict=True):
            blocks = {b: min(old.config[b], top) for b, top in step.tunable.items()}
            steps.append(step.configure(blocks, old.options["num_warps"]))
        yield retune(start, replace(start.plan, steps=tuple(steps)))

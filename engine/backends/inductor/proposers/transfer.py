"""Warm starts that give a region's kernels the configs that won at other sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE, find_leaders
from kernelopt.engine.backends.inductor.proposers.recipes import retune
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.search import warm_start

AS_CLOSE = 1.05  # to its roofline, as the first of its family came


def find_first_of_family(tuner: RegionTuner) -> RegionTuner | None:
    """Return this run's first whole search of a region with the same operations."""
    alike = (it for it in tuner.earlier if it.site.region.family == tuner.site.region.family)
    return next((t for t in alike if t.was_completed and t.site.time_ms and t.ranking()), None)


def does_as_well(tuner: RegionTuner, first: RegionTuner) -> bool:
    """Tell whether a region with little left to gain is as close to its roofline as the first."""
    is_as_close = tuner.roofline_ratio() <= AS_CLOSE * first.roofline_ratio()
    return is_as_close and tuner.share_left() < LARGE_SHARE


def from_family(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Start from this run's first region of the family. A small kernel may end its search there."""
    if (first := find_first_of_family(tuner)) is None:
        return
    yield list(_copy_configs(first.ranking()[0][0].plan, tuner))
    if does_as_well(tuner, first):
        tuner.stop("it is as close to the roofline as the first of its family")


def from_other_sizes(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Start from the family's winners in the tuning cache."""
    yield [each for _, won in warm_start.load(tuner) for each in _copy_configs(won.plan, tuner)]


def _copy_configs(earlier: LaunchPlan, tuner: RegionTuner) -> Iterator[Candidate]:
    for start in find_leaders(tuner):
        if [set(s.tunable) for s in earlier.steps] != [set(s.tunable) for s in start.plan.steps]:
            continue
        steps = []
        for old, step in zip(earlier.steps, start.plan.steps, strict=True):
            blocks = {b: min(old.config[b], top) for b, top in step.tunable.items()}
            steps.append(step.configure(blocks, old.options["num_warps"]))
        yield retune(start, replace(start.plan, steps=tuple(steps)))

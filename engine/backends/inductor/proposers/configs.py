"""Tunes block sizes and warps by hill climbing, after sampling if no good config is known."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from kernelopt.engine.backends.inductor.proposers.recipes import make_candidate, retune
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Step, evaluate
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search.local_search import hill_climb

NAME = "configs"
INDUCTORS = (NAME, "regenerate")  # proposers whose kernels Inductor wrote
WARPS = (1, 2, 4, 8, 16, 32)
SAMPLES, FEW_SAMPLES = 32, 12
CLIMB_ROUNDS = 6
SAMPLED_SOURCES, CLIMBED_SOURCES = 4, 2
CLOSE_BEHIND = 1.2
MAX_SLOWDOWN = 2.0  # no config makes up for being this much slower than the compiler's kernel
MIN_ROUND_GAIN, MIN_SMALL_ROUND_GAIN = 1.005, 1.03  # with and without a large share to save
CLEAR_WIN = 1.1
# These are shares of the call that a region could still save. A climb wins up to a fifth of that.
LARGE_SHARE, MIN_CLIMB_SHARE = 0.02, 0.005
ROW_BLOCK = re.compile(r"[RW]\d?_BLOCK")
MAX_PER_THREAD = 64  # more elements spill registers, and take seconds to compile

# The log2 of each tunable block, and then of the number of warps.
Point = tuple[int, ...]


def find_leaders(tuner: RegionTuner) -> list[Candidate]:
    """Return the fastest candidate of each source, and the region's own kernel if it has one."""
    region, starts = tuner.site.region, dict[str, Candidate]()
    for candidate, _ in tuner.ranking():
        starts.setdefault(candidate.plan.code, candidate)
    if len(region.kernels) == 1:  # a longer region's kernels are tuned as regions of their own
        own = make_candidate(tidy_compiled(region.baseline), Recipe(NAME, "same-kernel"))
        starts.setdefault(own.plan.code, own)
    return list(starts.values())


def climb(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Climb from the fastest kernels so far, which came with default configs."""
    if not tuner.has_gpu or tuner.speedup() * MAX_SLOWDOWN <= 1:
        return
    max_ms = CLOSE_BEHIND * (tuner.best_ms() or 0.0)
    leaders = find_leaders(tuner)[: CLIMBED_SOURCES if tuner.share_left() >= LARGE_SHARE else 1]
    for start in [each for each in leaders if _find_fastest(tuner, each)[1] <= max_ms]:
        for index in _list_tunable_steps(start.plan):
            yield from _climb_step(tuner, start, index)


def sample(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Sample the configs of Inductor's kernels, and climb from the best."""
    inductors = [each for each in find_leaders(tuner) if each.recipe.proposer in INDUCTORS]
    for start in inductors[:SAMPLED_SOURCES]:
        for index in _list_tunable_steps(start.plan):
            space = Space(_find_fastest(tuner, start)[0], index, tuner.site.region.size_names)
            if not tuner.has_gpu:  # nothing can be ranked, so one neighbor stands for them all
                yield [retune(start, plan) for plan in space.find_nearest(start.plan)]
            elif count := _count_samples(tuner):
                yield [retune(start, plan) for plan in space.sample(count)]
                yield from _climb_step(tuner, start, index)


def _count_samples(tuner: RegionTuner) -> int:
    """Return 0 if a rewritten kernel has won clearly, or has left little to gain."""
    rivals = [each for each, _ in tuner.ranking() if each.recipe.proposer not in INDUCTORS]
    if rivals and (tuner.speedup() >= CLEAR_WIN or tuner.share_left() < LARGE_SHARE):
        return 0
    return SAMPLES if tuner.share_left() >= LARGE_SHARE and not rivals else FEW_SAMPLES


def _list_tunable_steps(plan: LaunchPlan) -> Iterator[int]:
    """Skip the steps that only clear or merge scratch buffers, which take no time."""
    for index, step in enumerate(plan.steps):
        if any(each.is_pointer and each.value.startswith("p") for each in step.arguments):
            yield index


def _find_fastest(tuner: RegionTuner, start: Candidate) -> tuple[LaunchPlan, float]:
    alike = ((c.plan, ms) for c, ms in tuner.ranking() if c.plan.code == start.plan.code)
    return next(alike, (start.plan, math.inf))


def _climb_step(tuner: RegionTuner, start: Candidate, index: int) -> Iterator[Sequence[Candidate]]:
    def is_close_behind() -> bool:
        return best()[1] <= CLOSE_BEHIND * (tuner.best_ms() or 0.0)

    if tuner.share_left() < MIN_CLIMB_SHARE:
        return
    best = partial(_find_fastest, tuner, start)
    min_gain = MIN_ROUND_GAIN if tuner.share_left() >= LARGE_SHARE else MIN_SMALL_ROUND_GAIN
    for base in hill_climb(best, CLIMB_ROUNDS, min_gain, is_close_behind):
        space = Space(base, index, tuner.site.region.size_names)
        yield [retune(start, plan) for plan in space.list_neighbors()]


class Space:
    """A space holds the configs that one step of a plan could have."""

    def __init__(self, plan: LaunchPlan, index: int, sizes: dict[str, int]) -> None:
        self._plan, self._index = plan, index
        step = self._step = plan.steps[index]
        numels = {a.name: evaluate(a.value, sizes) for a in step.arguments if not a.is_pointer}
        axes = []
        for block, largest in step.tunable.items():
            numel = numels.get(f"{block.removesuffix('BLOCK').lower()}numel", largest)
            axes.append(range(min(_log2(largest), _log2(numel)) + 1))
        fixed = _count_fixed_elements(plan.source, step)
        self._per_thread = {
            point: fixed * 2 ** sum(point[:-1]) / (32 * 2 ** point[-1])
            for point in itertools.product(*axes, map(_log2, WARPS))
        }
        shows_its_blocks = bool(axes) or fixed > 1
        lowest = min(1.0, max(self._per_thread.values()) / 4) if shows_its_blocks else 0
        highest = max(MAX_PER_THREAD, min(self._per_thread.values()))
        self._points = [p for p, count in self._per_thread.items() if lowest <= count <= highest]

    def list_neighbors(self) -> list[LaunchPlan]:
        """Return the plans with one or two settings halved or doubled."""
        start = self._locate(self._plan)
        return [self._make_plan(p) for p in self._points if 0 < math.dist(start, p) < 1.5]

    def find_nearest(self, plan: LaunchPlan) -> list[LaunchPlan]:
        """Return at most one plan, with half the first block if possible, to change the grid."""
        start = self._locate(plan)
        others = sorted((math.dist(start, p), p) for p in self._per_thread if p != start)
        return [self._make_plan(point) for _, point in others[:1]]

    def sample(self, count: int) -> list[LaunchPlan]:
        """Return up to `count` plans, each as far as possible from all before it."""
        start = self._locate(self._plan)
        likely = [point for point in self._points if self._per_thread[point] <= MAX_PER_THREAD / 4]
        distances = {point: math.dist(point, start) for point in likely}
        chosen: list[Point] = []
        while len(chosen) < count and any(distances.values()):
            chosen.append(max(distances, key=distances.__getitem__))
            distances = {p: min(d, math.dist(p, chosen[-1])) for p, d in distances.items()}
        return [self._make_plan(point) for point in chosen]

    def _locate(self, plan: LaunchPlan) -> Point:
        return tuple(_log2(int(size or 1)) for size in plan.steps[self._index].config.values())

    def _make_plan(self, point: Point) -> LaunchPlan:
        step, steps, (*sizes, warps) = self._step, list(self._plan.steps), (2**n for n in point)
        steps[self._index] = step.configure(dict(zip(step.tunable, sizes, strict=True)), warps)
        return replace(self._plan, steps=tuple(steps))


def _log2(size: int) -> int:
    return max(0, size - 1).bit_length()


def _count_fixed_elements(source: str, step: Step) -> int:
    """Return the size of the blocks that hold a whole row, as a persistent reduction's do."""
    body = source.partition(f"def {step.kernel}(")[2].partition("\n@")[0]
    written = re.findall(r"BLOCK: tl\.constexpr = (\d+)", body)  # as in an agent's kernel
    names = filter(ROW_BLOCK.fullmatch, step.constants.keys() - step.tunable.keys())
    return math.prod([*map(int, written), *(evaluate(name, step.constants) for name in names)])

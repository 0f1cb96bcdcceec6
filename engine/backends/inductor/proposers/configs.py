"""Searches block sizes and warps: a climb from the best, after a spread if nothing is known."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Step, evaluate, method_of
from kernelopt.engine.search.local_search import hill_climb

NAME = "configs"
INDUCTORS = (NAME, "regenerate")  # proposers whose kernels Inductor wrote
WARPS = (1, 2, 4, 8, 16, 32)
SPREAD = 32
SMALL_SPREAD = 12
CLIMB_ROUNDS = 6
TUNED_BODIES = 3
CLIMBED_BODIES = 2
CLOSE_BEHIND = 1.2
MOST_CLIMBED = 2.0  # no config makes up for being this much slower than the compiler's kernel
WORTH_ANOTHER_ROUND = 1.005
CLEAR_WIN = 1.1
LARGE_SHARE = 0.02  # of the call, that the region could still save
# More elements than this for each thread spill registers, and take seconds to compile.
MOST_PER_THREAD = 64

# The powers of two of each tunable block, and then of the number of warps.
Point = tuple[int, ...]


def leaders(tuner: RegionTuner) -> list[Candidate]:
    """The fastest of each distinct source. Longer regions' own kernels are tuned one by one."""
    region = tuner.site.region
    own = [Candidate(region.baseline, NAME, "the same kernel")] if len(region.kernels) == 1 else []
    starts: dict[str, Candidate] = {}
    for candidate in (*(candidate for candidate, _ in tuner.ranking()), *own):
        starts.setdefault(candidate.plan.source, candidate)
    return list(starts.values())


def with_configs_from(earlier: LaunchPlan, tuner: RegionTuner) -> list[Candidate]:
    """The tuner's leaders, launched as a plan for other sizes was."""
    return [
        Candidate(plan, start.proposer, described(start.description, plan))
        for start in leaders(tuner)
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


def climb(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """For kernels that came with likely configs."""
    ranking = _times_by_source(tuner)
    is_hopeful = tuner.has_gpu and tuner.speedup() * MOST_CLIMBED > 1
    for start in leaders(tuner)[:CLIMBED_BODIES] if is_hopeful else ():
        if ranking.get(start.plan.source, math.inf) <= CLOSE_BEHIND * min(
            ranking.values(), default=0
        ):
            for index in _tuned_steps(start.plan):
                yield from _climb(tuner, start, index)


def spread(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """For Inductor's kernels, unless a rewritten one has won clearly or left little to gain."""
    inductors = [c for c in leaders(tuner) if c.proposer in INDUCTORS]
    for start in inductors[: 1 + TUNED_BODIES]:
        for index in _tuned_steps(start.plan):
            space = Space(_fastest(tuner, start), index, tuner.site.region.size_names)
            if not tuner.has_gpu:  # nothing can be ranked, so one neighbour stands for them all
                yield _at(start, space, space.nearest(space.point_of(start.plan)))
            elif count := _spread_size(tuner):
                yield _at(start, space, space.spread(count))
                yield from _climb(tuner, start, index)


def _spread_size(tuner: RegionTuner) -> int:
    rivals = [c for c, _ in tuner.ranking() if c.proposer not in INDUCTORS]
    if rivals and (tuner.speedup() >= CLEAR_WIN or tuner.share_left() < LARGE_SHARE):
        return 0
    return SPREAD if tuner.share_left() >= LARGE_SHARE and not rivals else SMALL_SPREAD


def _tuned_steps(plan: LaunchPlan) -> list[int]:
    """Not those that only clear or merge scratch buffers, which take no time."""
    return [
        index
        for index, step in enumerate(plan.steps)
        if any(
            argument.is_pointer and argument.value.startswith("p") for argument in step.arguments
        )
    ]


def _fastest(tuner: RegionTuner, start: Candidate) -> LaunchPlan:
    alike = (c.plan for c, _ in tuner.ranking() if c.plan.source == start.plan.source)
    return next(alike, start.plan)


def _climb(tuner: RegionTuner, start: Candidate, index: int) -> Iterator[Sequence[Candidate]]:
    def time_ms() -> float:
        return _times_by_source(tuner).get(start.plan.source, math.inf)

    def best() -> tuple[LaunchPlan, float]:
        return _fastest(tuner, start), time_ms()

    def is_close_behind() -> bool:
        return time_ms() <= CLOSE_BEHIND * (tuner.best_ms() or 0.0)

    for base in hill_climb(best, CLIMB_ROUNDS, WORTH_ANOTHER_ROUND, is_close_behind):
        space = Space(base, index, tuner.site.region.size_names)
        yield _at(start, space, space.neighbours(space.point_of(base)))


def _times_by_source(tuner: RegionTuner) -> dict[str, float]:
    return {candidate.plan.source: ms for candidate, ms in reversed(tuner.ranking())}


def _at(start: Candidate, space: "Space", points: Sequence[Point]) -> list[Candidate]:
    plans = map(space.plan_at, points)
    return [Candidate(plan, start.proposer, described(start.description, plan)) for plan in plans]


def described(description: str, plan: LaunchPlan) -> str:
    """With the plan's configs in the place of any that it names."""

    def settings(step: Step) -> str:
        blocks = [f"{name}={step.constants[name]}" for name in step.tunable]
        return ", ".join([*blocks, f"num_warps={step.options['num_warps']}"])

    return f"{method_of(description)}, launched with {'; '.join(map(settings, plan.steps))}"


class Space:
    """The configs of one step of a plan."""

    def __init__(self, plan: LaunchPlan, index: int, sizes: dict[str, int]) -> None:
        self._plan, self._index = plan, index
        step = self._step = plan.steps[index]
        numels = {a.name: evaluate(a.value, sizes) for a in step.arguments if not a.is_pointer}
        axes = []
        for block, largest in step.tunable.items():
            numel = numels.get(f"{block.removesuffix('BLOCK').lower()}numel", largest)
            axes.append(range(min(_power(largest), _power(numel)) + 1))
        fixed = _fixed_elements(plan.source, step.kernel)
        self._per_thread = {
            point: fixed * 2 ** sum(point[:-1]) / (32 * 2 ** point[-1])
            for point in itertools.product(*axes, map(_power, WARPS))
        }
        shows_its_blocks = bool(axes) or fixed > 1
        least = min(1.0, max(self._per_thread.values()) / 4) if shows_its_blocks else 0
        most = max(MOST_PER_THREAD, min(self._per_thread.values()))
        self.points = [p for p, count in self._per_thread.items() if least <= count <= most]

    def point_of(self, plan: LaunchPlan) -> Point:
        step = plan.steps[self._index]
        sizes = [*(step.constants[block] for block in step.tunable), step.options["num_warps"]]
        return tuple(_power(int(size or 1)) for size in sizes)

    def plan_at(self, point: Point) -> LaunchPlan:
        step, (*blocks, warps) = self._step, (2**power for power in point)
        constants = {**step.constants, **dict(zip(step.tunable, blocks, strict=True))}
        steps = list(self._plan.steps)
        options = {**step.options, "num_warps": warps}
        steps[self._index] = replace(step, constants=constants, options=options)
        return replace(self._plan, steps=tuple(steps))

    def neighbours(self, point: Point) -> list[Point]:
        """One or two settings halved or doubled."""
        return [other for other in self.points if 0 < math.dist(point, other) < 1.5]

    def nearest(self, point: Point) -> list[Point]:
        """With half the first block, if there is such a point: enough to change the grid."""
        others = [other for other in self._per_thread if other != point]
        return sorted(others, key=lambda other: (math.dist(point, other), other))[:1]

    def spread(self, count: int) -> list[Point]:
        """Each next point is the one furthest from all before it."""
        start = self.point_of(self._plan)
        likely = [point for point in self.points if self._per_thread[point] <= MOST_PER_THREAD / 4]
        distances = {point: math.dist(point, start) for point in likely}
        chosen: list[Point] = []
        while len(chosen) < count and any(distances.values()):
            chosen.append(max(distances, key=distances.__getitem__))
            distances = {p: min(d, math.dist(p, chosen[-1])) for p, d in distances.items()}
        return chosen


def _power(size: int) -> int:
    return max(0, size - 1).bit_length()


def _fixed_elements(source: str, kernel: str) -> int:
    """A persistent reduction sets its own block, to cover the row."""
    body = source.partition(f"def {kernel}(")[2].partition("\n@")[0]
    return math.prod(map(int, re.findall(r"BLOCK: tl\.constexpr = (\d+)", body)))

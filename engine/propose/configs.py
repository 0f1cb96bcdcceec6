"""Searches block sizes and warps: a spread over the whole space, then a climb from the best."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelopt.engine.plan import Candidate, LaunchPlan, Step, evaluate
from kernelopt.engine.study import Study

NAME = "configs"
WARPS = (1, 2, 4, 8, 16, 32)
SPREAD = 32
CLIMB_ROUNDS = 6
TUNED_BODIES = 3
# More elements than this for each thread spill registers, and take seconds to compile.
MOST_PER_THREAD = 64

# The powers of two of each tunable block, and then of the number of warps.
Point = tuple[int, ...]


def propose(study: Study) -> Iterator[Sequence[Candidate]]:
    for start in _starting_points(study):
        for index in range(len(start.plan.steps)):
            yield from _tune(study, start, index)


def _starting_points(study: Study) -> list[Candidate]:
    """The fastest of each distinct source. Longer regions' own kernels are tuned one by one."""
    region = study.region
    starts: dict[str, Candidate] = {}
    for candidate, _ in study.ranking():
        if candidate.plan.source != region.baseline.source:
            starts.setdefault(candidate.plan.source, candidate)
    own = [Candidate(region.baseline, NAME, "the same kernel")] if len(region.kernels) == 1 else []
    return [*own, *starts.values()][: 1 + TUNED_BODIES]


def _tune(study: Study, start: Candidate, index: int) -> Iterator[Sequence[Candidate]]:
    def leaders() -> list[LaunchPlan]:
        plans = [c.plan for c, _ in study.ranking() if c.plan.source == start.plan.source]
        return [*plans, start.plan][:2]

    base = leaders()[0] if index else start.plan
    space = Space(base, index, study.region.size_names)

    def candidates(points: Sequence[Point]) -> list[Candidate]:
        plans = (space.plan_at(point) for point in points)
        return [Candidate(plan, start.proposer, _describe(start, plan)) for plan in plans]

    if not study.has_gpu:  # nothing can be ranked, so one neighbour stands for them all
        yield candidates(space.nearest(space.point_of(base)))
        return
    yield candidates(space.spread(SPREAD))
    for _ in range(CLIMB_ROUNDS):
        near = [point for plan in leaders() for point in space.neighbours(space.point_of(plan))]
        batch = [candidate for candidate in candidates(near) if not study.was_tried(candidate)]
        if not batch:
            return
        yield batch


def _describe(start: Candidate, plan: LaunchPlan) -> str:
    def settings(step: Step) -> str:
        blocks = [f"{name}={step.constants[name]}" for name in step.tunable]
        return ", ".join([*blocks, f"num_warps={step.options['num_warps']}"])

    what = start.description.partition(", launched with ")[0]
    return f"{what}, launched with {'; '.join(map(settings, plan.steps))}"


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
        least = min(1.0, max(self._per_thread.values()) / 4)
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

"""The agents on a compiled model: which regions they get, and how their code replaces one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.agents.subject import NAME, SCREEN_SHARE, Launch, Task, launches_of
from kernelopt.engine.agents.team import Found, Team, Winners
from kernelopt.engine.backends.inductor import plan_text
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region, evaluate
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.processes import ncu
from kernelopt.engine.processes.pool import WorkerPool
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.search import roofline
from kernelopt.engine.search.evaluate import Evaluator, bare
from kernelopt.engine.search.study import Winner
from kernelopt.engine.store.journal import Trial

MOST_REGIONS = 8
LEAST_SHARE = 0.02  # of the call's time, that a region could still save
LEAST_OF_THE_FIRST = 0.3  # a region with less to gain than this is not worth a share of tokens


@dataclass(frozen=True)
class Start:
    winners: tuple[Winner, ...]
    regions: tuple[str, ...]  # for the agents
    distance: float | None = None  # the call's time with the winners, over its time at the limit


def improve(
    team: Team,
    workspace: Workspace,
    pool: WorkerPool,
    evaluator: Evaluator,
    regions: Sequence[Region],
    search: Callable[[], Sequence[Winner]],
) -> Winners[Winner]:
    """What `search` finds, with what the agents beat replaced. Raises `Paused`."""
    capture = evaluator.capture

    def begin(share: float) -> Start:
        with workspace.clock.limit(share * workspace.clock.left_s):
            found = tuple(search())
        chosen = tuple(region.id for region in choose(capture, regions, found))
        return Start(found, chosen, _distance(capture, found))

    start = team.start(capture.environment, Start, begin)
    known = {region.id: region for region in capture.regions}
    winners = [replace(w, region=known[w.region.id]) for w in start.winners if w.region.id in known]
    chosen = [known[name] for name in start.regions if name in known]
    subjects = [RegionSubject(workspace, pool, evaluator, region, winners) for region in chosen]
    found = team.search(workspace, capture.environment, subjects)
    theirs = [subject.winner(found[subject.id]) for subject in subjects if subject.id in found]
    theirs = [each for each in theirs if each.examined.verdict and each.examined.verdict.passed]
    taken = {call for winner in theirs for call in winner.region.calls}
    kept = [winner for winner in winners if taken.isdisjoint(winner.region.calls)]
    return Winners([*kept, *theirs], winners)


def choose(capture: Capture, regions: Sequence[Region], winners: Sequence[Winner]) -> list[Region]:
    """Those with the most left to gain that share no launch. A shorter one is likelier to work."""
    competing = {call for w in winners if w.region.library for call in w.region.calls}
    regions = [r for r in regions if not r.library and competing.isdisjoint(r.calls)]
    if not capture.environment.gpu:
        left = {region: float(len(region.kernels)) for region in regions}
    else:
        left = {r: roofline.saving_ms(capture, r) - _saved_ms(r, winners) for r in regions}
        least = max(
            [
                LEAST_SHARE * roofline.whole_ms(capture),
                *(LEAST_OF_THE_FIRST * ms for ms in left.values()),
            ]
        )
        left = {region: ms for region, ms in left.items() if ms >= least}
    chosen: list[Region] = []
    for region in sorted(left, key=lambda region: -left[region] / len(region.kernels) ** 0.25):
        if all(region.calls.isdisjoint(other.calls) for other in chosen):
            chosen.append(region)
    return chosen[:MOST_REGIONS]


def _distance(capture: Capture, winners: Sequence[Winner]) -> float | None:
    if capture.time_ms is None:
        return None
    reached = roofline.speedup_from(capture, sum(winner.saving_ms for winner in winners))
    return roofline.speedup_at_the_limit(capture) / reached


def _saved_ms(region: Region, winners: Sequence[Winner]) -> float:
    """By the winners that a replacement of this region would put out."""
    return sum(winner.saving_ms for winner in winners if winner.region.calls & region.calls)


class RegionSubject:
    def __init__(
        self,
        workspace: Workspace,
        pool: WorkerPool,
        evaluator: Evaluator,
        region: Region,
        winners: Sequence[Winner],
    ) -> None:
        self._workspace, self._pool, self._evaluator = workspace, pool, evaluator
        self._region, self._saved_ms = region, _saved_ms(region, winners)
        self.id = region.id
        self._start = next((w.candidate.plan for w in winners if w.region == region), None)

    def task(self) -> Task:
        region = self._region
        time_ms = baseline_ms = self._evaluator.baseline_ms(region)
        contract = _contract(region)
        if baseline_ms:
            time_ms = max(baseline_ms - self._saved_ms / len(region.starts), 1e-6)
        if self._saved_ms and not self._start:
            contract += "\nThe time of #0 is that of a tuned form of its code."
        code = plan_text.render(region, self._plan(None))
        limit_ms = roofline.limit_ms(self._evaluator.capture, region)
        return Task("model", region.family, contract, code, time_ms, limit_ms, region.bytes_moved)

    def build(self, code: str, description: str) -> Candidate:
        return Candidate(plan_text.read(self._region, code), NAME, description)

    def screen(self, candidates: Sequence[Candidate]) -> list[Trial | None]:
        clock = self._workspace.clock
        kept_s = (1 - SCREEN_SHARE) * clock.left_s
        screened = self._evaluator.screen(self._region, candidates, lambda: clock.left_s - kept_s)
        trials = {candidate.id: trial for candidate, trial in screened}
        return [trials.get(candidate.id) for candidate in candidates]

    def examine(self, candidate: Candidate) -> Verdict:
        verdict = self._evaluator.examine(self._region, candidate).verdict
        assert verdict
        return verdict

    def launches(self, candidate: Candidate | None) -> list[Launch]:
        plan, sizes = self._plan(candidate), self._region.size_names
        jobs = [KernelJob(step, plan.source, wants_resources=True) for step in plan.steps]
        programs = [
            math.prod(evaluate(axis, {**sizes, **step.constants}) for axis in step.grid)
            for step in plan.steps
        ]
        return launches_of(self._pool.compile(jobs, self._evaluator.capture.environment), programs)

    def counters(self, candidate: Candidate | None) -> dict[str, dict[str, str]]:
        plan = self._plan(candidate)
        kernels = [step.kernel for step in plan.steps]
        return ncu.read_counters(self._workspace, bare(self._region, plan), kernels)

    def winner(self, found: Found) -> Winner:
        """Its gate 2 and its baseline are in the journal, so this needs no worker."""
        region, candidate = self._region, self.build(found.code, found.description)
        examined = self._evaluator.examine(region, candidate)
        baseline_ms = self._evaluator.baseline_ms(region)
        return Winner(region, candidate, examined, baseline_ms or 0.0, found.time_ms or 0.0)

    def _plan(self, candidate: Candidate | None) -> LaunchPlan:
        return candidate.plan if candidate else self._start or self._region.baseline


def _contract(region: Region) -> str:
    lines = [f"It stands in for torch.compile's {', '.join(region.kernels)}."]
    first: dict[int, int] = {}
    for index, pointer in enumerate(region.pointers):
        buffer = region.buffers[pointer.buffer]
        if not buffer.is_written:
            use = "input, read only"
        elif buffer.is_output:
            use = "updated in place" if buffer.is_input else "output"
        else:
            use = (
                "input, free to overwrite" if buffer.is_input else "temporary, need not be written"
            )
        layout = f"{buffer.dtype}, shape {list(pointer.shape)}, strides {list(pointer.stride)}"
        lines.append(f"p{index}: {layout}: {use}")
        if (other := first.setdefault(pointer.buffer, index)) != index:
            lines[-1] += f"; it is p{other} {pointer.offset - region.pointers[other].offset:+}"
    return "\n".join([*lines, *(f"{name} = {size}" for name, size in region.size_names.items())])

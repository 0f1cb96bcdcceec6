"""The agents on a model's region: what they are told of it, and how their code replaces it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from kernelopt.engine.agents.subject import NAME, SiteSubject, Task, Topic
from kernelopt.engine.backends.inductor import (
    headroom,
    launch_costs,
    plan_text,
    relatives,
    shape_reads,
)
from kernelopt.engine.backends.inductor.site import RegionSite, RegionWinner
from kernelopt.engine.codegen.library.rules import FIRST_WITH_TMA, find_choices
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import (
    MULTIPROCESSORS,
    Candidate,
    LaunchPlan,
    Library,
    Region,
    View,
    evaluate,
)
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.gates import static
from kernelopt.engine.search.evaluator import Evaluator


def _can_be_drafted(plan: LaunchPlan) -> bool:
    """Tell whether an agent could have written the plan. A scheme is for our own rules alone."""
    return not (plan.library or plan.scheme)


class RegionSubject(SiteSubject[RegionSite, Candidate]):
    def __init__(
        self,
        site: RegionSite,
        evaluator: Evaluator,
        winners: Sequence[RegionWinner],
        alike: Sequence[RegionSite] = (),
    ) -> None:
        super().__init__(
            site, evaluator, [it for it in winners if _can_be_drafted(it.candidate.plan)]
        )
        self._saved_ms = headroom.sum_saved_ms(site, winners)
        self.relatives = [RegionSubject(each, evaluator, winners) for each in alike]

    @property
    def start(self) -> Candidate:
        return self._start.candidate if self._start else self._runner_up or self._site.baseline

    @cached_property
    def _runner_up(self) -> Candidate | None:
        """Return the rules' best for a library call that they did not win, or else their first."""
        region, times = self._site.region, {}
        for choice in find_choices(region, self._context.capability) if region.library else ():
            candidate = Candidate(choice.plan, Recipe("compete", choice.rule), "")
            trial = self._evaluator.recall(self._site, candidate, "screen")
            if _can_be_drafted(choice.plan) and not (trial and trial.verdict):
                times[candidate.id] = candidate, (trial and trial.time_ms) or math.inf
        return min(times.values(), key=lambda pair: pair[1], default=(None,))[0]

    @property
    def start_ms(self) -> float | None:
        site = self._site
        if not (baseline_ms := self._evaluator.baseline_ms(site)):
            return None
        return max(baseline_ms - self._saved_ms / site.shown_share / len(site.region.starts), 1e-6)

    def task(self) -> Task:
        site, region, plan = self._site, self._site.region, self.start.plan
        if is_compiled := self.start is site.baseline:
            plan = tidy_compiled(plan, lifts_sizes=False)  # that saves a third of its tokens
        alike = [each._site.region for each in self.relatives]
        terms = *_list_terms(region), *relatives.describe(region, alike)
        topics: tuple[Topic, ...] = ()
        if call := region.library:
            topics = (
                ("library", "tma") if self._context.capability >= FIRST_WITH_TMA else ("library",)
            )
        return Task(
            kind="model",
            family=region.family,
            contract="\n".join([*terms, *self._qualify_times()]),
            code=plan_text.render(region, plan, is_compiled=is_compiled),
            time_ms=self.start_ms,
            limit_ms=headroom.find_limit_ms(site) or None,
            bytes_moved=region.bytes_moved,
            flops=library_calls.count_flops(call) if call else None,
            helpers=plan_text.render_templates(plan),
            topics=topics,
            counts_host=bool(site.capture.host_weight),
        )

    def may_serve_relatives(self, code: str) -> bool:
        return shape_reads.occur_in(code)

    def _qualify_times(self) -> Iterator[str]:
        """Say so where the time to beat is not the GPU's time for the code that is shown."""
        if launch_ms := launch_costs.for_launch_ms(self._site.capture):
            cost = f"{launch_ms * 1e3:.1f} us for each launch"
            yield f"The model is launch-bound, so all times include the CPU's: {cost}."
        if self._start:
            return
        if self._runner_up:
            trial = self._evaluator.recall(self._site, self._runner_up, "screen")
            took = f"took {trial.time_ms * 1e3:.1f} us" if trial and trial.time_ms else "is untimed"
            yield f"The time of #0 is the one to beat. The code of #0 did not win, and {took}."
        elif self._saved_ms:
            yield "The time of #0 is that of a tuned form of its code."

    def build(self, code: str, description: str) -> Candidate:
        return Candidate(plan_text.read(self._site.region, code), Recipe(NAME), description)

    def list_launches(self, candidate: Candidate) -> list[tuple[KernelJob, int | None]]:
        sms = self._context.environment.multiprocessors or 1

        def count_programs(job: KernelJob) -> int:
            names = {**self._site.region.size_names, **job.step.constants, MULTIPROCESSORS: sms}
            return math.prod(evaluate(axis, names) for axis in job.step.grid)

        return [(job, count_programs(job)) for job in self._site.compile_jobs(candidate)]


def _list_terms(region: Region) -> Iterator[str]:
    """Yield the lines of a region's contract."""
    yield f"It stands in for torch.compile's {', '.join(region.kernels)}."
    aligned = {argument.value for argument in static.list_pointers(region) if argument.divisible}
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
        if (other := first.setdefault(pointer.buffer, index)) != index:
            use += f"; it is p{other} {pointer.offset - region.pointers[other].offset:+}"
        if region.library and f"p{index}" not in aligned:
            use += "; not aligned"
        layout = f"{buffer.dtype}, shape {list(pointer.shape)}, strides {list(pointer.stride)}"
        yield f"p{index}: {layout}: {use}"
    yield from (f"{name} = {size}" for name, size in region.size_names.items())
    if call := region.library:
        yield f"The library call is {_write_call(region, call)}."
        if call.result.dtype == "float32":
            yield f"TF32 is {'allowed' if call.allows_tf32 else 'not allowed'}."


def _write_call(region: Region, call: Library) -> str:
    def write(view: View) -> str:
        pointer = region.get_pointer(view.buffer)
        if (view.shape, view.stride) == (pointer.shape, pointer.stride):
            return view.buffer
        return f"{view.buffer}.as_strided({list(view.shape)}, {list(view.stride)})"

    words = [*map(write, call.operands), *map(repr, call.arguments)]
    words += [f"{name}={value!r}" for name, value in call.keywords.items()]
    return f"{write(call.result)} = torch.{call.function}({', '.join(words)})"

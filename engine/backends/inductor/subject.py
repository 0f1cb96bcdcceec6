"""The agents on a compiled model: which regions they get, and how their code replaces one."""

import math
from collections.abc import Sequence

from kernelopt.engine.agents.subject import NAME, SiteSubject, Task
from kernelopt.engine.backends.inductor import plan_text
from kernelopt.engine.backends.inductor.site import RegionSite, RegionWinner
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, Region, evaluate
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search import roofline
from kernelopt.engine.search.evaluator import Evaluator

MAX_SITES = 8
MIN_SHARE = 0.02  # of the call's time, that a region could still save
MIN_OF_THE_FIRST = 0.3  # a region with less to gain than this is not worth a share of tokens


def choose(
    capture: Capture, sites: Sequence[RegionSite], winners: Sequence[RegionWinner]
) -> list[RegionSite]:
    """Choose disjoint sites with the most left to gain. A shorter one is likelier to work."""
    competing = {call for each in winners if each.site.region.library for call in each.site.calls}
    sites = [site for site in sites if not site.region.library and competing.isdisjoint(site.calls)]
    if not capture.environment.gpu:
        left = {site: float(len(site.kernels)) for site in sites}
    else:
        left = {site: site.max_saving_ms - _sum_saved_ms(site, winners) for site in sites}
        most_ms = max(left.values(), default=0.0)
        min_ms = max(MIN_SHARE * roofline.whole_ms(capture), MIN_OF_THE_FIRST * most_ms)
        left = {site: ms for site, ms in left.items() if ms >= min_ms}
    chosen: list[RegionSite] = []
    for site in sorted(left, key=lambda site: -left[site] / len(site.kernels) ** 0.25):
        if all(site.calls.isdisjoint(other.calls) for other in chosen):
            chosen.append(site)
    return chosen[:MAX_SITES]


def _sum_saved_ms(site: RegionSite, winners: Sequence[RegionWinner]) -> float:
    """Return the saving of the winners that a replacement of this site would displace."""
    return sum(winner.saving_ms for winner in winners if winner.site.calls & site.calls)


class RegionSubject(SiteSubject[RegionSite, Candidate]):
    def __init__(
        self, site: RegionSite, evaluator: Evaluator, winners: Sequence[RegionWinner]
    ) -> None:
        super().__init__(site, evaluator, winners)
        self._saved_ms = _sum_saved_ms(site, winners)

    def task(self) -> Task:
        site, region = self._site, self._site.region
        time_ms, contract = self._evaluator.baseline_ms(site), _contract(region)
        if time_ms:
            time_ms = max(time_ms - self._saved_ms / len(region.starts), 1e-6)
        if self._saved_ms and not self._start:
            contract += "\nThe time of #0 is that of a tuned form of its code."
        code, times = plan_text.render(region, self.start.plan), (time_ms, site.roofline_ms)
        return Task("model", region.family, contract, code, *times, region.bytes_moved)

    def build(self, code: str, description: str) -> Candidate:
        return Candidate(plan_text.read(self._site.region, code), Recipe(NAME), description)

    def list_launches(self, candidate: Candidate) -> list[tuple[KernelJob, int | None]]:
        def count_programs(job: KernelJob) -> int:
            names = {**self._site.region.size_names, **job.step.constants}
            return math.prod(evaluate(axis, names) for axis in job.step.grid)

        return [(job, count_programs(job)) for job in self._site.compile_jobs(candidate)]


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

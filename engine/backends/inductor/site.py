"""A region of a compiled model as a site, whose candidates are launch plans."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from kernelopt.engine.backends.inductor import launch_costs
from kernelopt.engine.core import codec, float64
from kernelopt.engine.core.measurements import Binary, Capture
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region
from kernelopt.engine.core.protocol import ExamineRegion, KernelJob, SanitizePlan, Screen
from kernelopt.engine.core.types import Recipe, Settings
from kernelopt.engine.gates import static
from kernelopt.engine.search import roofline
from kernelopt.engine.search.site import Site, Winner, choose_disjoint
from kernelopt.engine.search.tuner import Proposer, Tuner
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey

# Another region around a tuned library call, with another layout or less fused into it, is
# expected to keep at least this much of the tuned one's time ratio.
SIBLING_RATIO = 0.7


class RegionSite(Site[Candidate]):
    is_generated = True

    def __init__(
        self,
        region: Region,
        capture: Capture,
        max_memory_growth: float = Settings.max_memory_growth,
    ) -> None:
        self.region, self.capture, self._max_memory_growth = region, capture, max_memory_growth
        self.id, self.kernels, self.calls = region.id, region.kernels, region.calls
        self.baseline = Candidate(region.baseline, Recipe("compiler"), "the compiler's own kernels")
        self.shown_share = launch_costs.estimate_shown_share(capture)
        self.whole_ms, self.weight = roofline.whole_ms(capture), self.shown_share * region.weight
        if region.time_ms is not None:
            self.time_ms = region.time_ms + self.estimate_launch_ms(self.baseline)
            if (least_ms := roofline.roofline_ms(capture, region)) is not None:
                least_ms += launch_costs.for_plan_ms(capture, region)
                self.roofline_ms = min(least_ms, self.time_ms)
        if call := region.library:
            self.is_coarse = call.allows_tf32 or call.result.dtype in ("float16", "bfloat16")

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey("model", self.region.family, self.capture.environment.gpu)

    def check(self, candidate: Candidate) -> None:
        static.check_plan(self.region, candidate.plan)
        if peak_bytes := self.capture.peak_bytes:
            static.check_memory(self.region, candidate.plan, peak_bytes, self._max_memory_growth)

    def compile_jobs(self, candidate: Candidate) -> list[KernelJob]:
        plan = candidate.plan
        return [KernelJob(step, source=plan.source, wants_resources=True) for step in plan.steps]

    def estimate_launch_ms(self, candidate: Candidate) -> float:
        if candidate is self.baseline:
            return launch_costs.for_baseline_ms(self.capture, self.region)
        return launch_costs.for_plan_ms(self.capture, self.region, candidate.plan)

    def reference_jobs(self) -> list[KernelJob]:
        plan = float64.widen_region(self.region)
        return [KernelJob(step, source=plan.source) for step in plan.steps] if plan else []

    def check_binaries(
        self, candidate: Candidate, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        static.check_binaries(self.region, built, baseline, candidate.plan)

    def screen_request(self, candidate: Candidate, best_ms: float | None) -> Screen:
        return Screen(self.id, None if candidate is self.baseline else candidate.plan, best_ms)

    def examine_request(self, candidate: Candidate, seed: int) -> ExamineRegion:
        return ExamineRegion(self.id, candidate.plan, seed)

    def bare_request(self, candidate: Candidate) -> SanitizePlan:
        buffers = tuple((buffer.dtype, buffer.numel) for buffer in self.region.buffers)
        pointers = tuple((pointer.buffer, pointer.offset) for pointer in self.region.pointers)
        return SanitizePlan(candidate.plan, buffers, pointers, self.region.sizes)

    def encode(self, candidate: Candidate) -> Any:
        return codec.encode(candidate.plan)

    def decode(self, cached: CachedWinner) -> Candidate:
        plan = codec.decode(LaunchPlan, cached.payload)
        return Candidate(plan, cached.recipe or Recipe(cached.proposer), cached.description)

    def binary_key(self, candidate: Candidate, built: Sequence[Binary]) -> str:
        steps = [(step.arguments, step.grid, step.constants) for step in candidate.plan.steps]
        return codec.digest([[binary.digest for binary in built], steps, candidate.plan.scratch])

    def group_of(self, candidate: Candidate) -> object:
        # Gate 2 mostly refuses some code. Around a library call, each config has its own code.
        return candidate.method if self.region.library else candidate.plan.code

    def smaller(self, candidate: Candidate) -> list[Self]:
        plan = candidate.plan
        if not re.search(r"\bn\d+\b", str(codec.encode([plan.steps, plan.scratch]))):
            return []  # it was written for one size
        return [*map(self.with_region, self.region.smaller)]

    def with_region(self, region: Region) -> Self:
        return type(self)(region, self.capture, self._max_memory_growth)

    def weight_with(self, smaller: Sequence[Self]) -> float:
        served = replace(self.region, smaller=tuple(each.region for each in smaller))
        return self.shown_share * served.weight

    def estimate_saving_ms(
        self, other: Self, ranking: Sequence[tuple[Candidate, float]]
    ) -> float | None:
        if not (self.time_ms and other.time_ms and self.shares_library_call(other)):
            return None
        times = [ms for it, ms in ranking if not it.plan.library and it.plan.scheme != "algebra"]
        if not times:
            return None
        return self.time_ms * (1 - SIBLING_RATIO * (times[0] / other.time_ms)) * self.weight

    def shares_library_call(self, other: Self) -> bool:
        return not self._library_calls().isdisjoint(other._library_calls())

    def _library_calls(self) -> set[int]:
        call = self.region.library
        return {start + call.position for start in self.region.starts} if call else set()


RegionTuner = Tuner[RegionSite, Candidate]
RegionProposer = Proposer[RegionSite, Candidate]
RegionWinner = Winner[RegionSite, Candidate]


def saving_at_roofline_ms(capture: Capture) -> float:
    """Return what the call would save if its best disjoint regions ran at their rooflines."""
    sites = (RegionSite(region, capture) for region in capture.regions)
    savings = {site: site.max_saving_ms for site in sites}
    return sum(savings[site] for site in choose_disjoint(savings))


def weigh_host(capture: Capture) -> Capture:
    """Return the capture with the weight that the host has in a search of its regions."""
    gpu_saving_ms = saving_at_roofline_ms(replace(capture, host_weight=0.0))
    return replace(capture, host_weight=launch_costs.estimate_hidden_share(capture, gpu_saving_ms))


def speedup_at_roofline(capture: Capture) -> float:
    return roofline.speedup_from(capture, saving_at_roofline_ms(capture))


def worth_tuning(sites: Sequence[RegionSite], capture: Capture) -> list[RegionSite]:
    """Return the sites that could save enough, largest saving first. Without a GPU, all can."""
    if capture.time_ms is None:
        return sorted(sites, key=lambda site: len(site.kernels))
    found = (site for site in sites if site.max_saving_ms >= roofline.MIN_SHARE * capture.time_ms)
    return sorted(found, key=lambda site: -site.max_saving_ms)

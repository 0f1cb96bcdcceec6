"""The backend for a model: it compiles and profiles the model, and writes a replacement folder."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.backends.base import Backend, Stop
from kernelopt.engine.backends.inductor import headroom, patch, staged, subject
from kernelopt.engine.backends.inductor.capturing import capture_model, capture_rewritten
from kernelopt.engine.backends.inductor.existing import ExistingReplacements
from kernelopt.engine.backends.inductor.proposers import LIBRARY_PROPOSERS, PROPOSERS, reschedule
from kernelopt.engine.backends.inductor.prune import FolderPruner
from kernelopt.engine.backends.inductor.renewal import Renewer
from kernelopt.engine.backends.inductor.site import (
    RegionProposer,
    RegionSite,
    RegionWinner,
    speedup_at_roofline,
    weigh_host,
    worth_tuning,
)
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, count_scratch_bytes
from kernelopt.engine.core.types import Profile, RegionSummary, Replacement, TargetResult
from kernelopt.engine.gates.performance import may_be_launch_bound
from kernelopt.engine.processes.pool import open_pool
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.manifest import Entry, Record
from kernelopt.engine.report.advice import warn_of_idle_gpu
from kernelopt.engine.search import budget, roofline
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Trial

# Confirming loads and compiles the model again, and calls it a few hundred times.
CONFIRM_BASE_S = 8.0
CONFIRM_COMPILES = 1.5
INTERPRETED_CONFIRM_COMPILES = 4.0  # its few calls are slow, and not timed beforehand
CONFIRM_CALLS = 400
SECOND_PROCESS_SHARE = 0.75  # it repeats gate 4, but not gate 3
MANY_KERNELS = 8  # among so many, one winner may well spoil the set, and bisection takes time
# Rewrites have gained something already. Kernels that promise half of this gain are confirmed.
SPEEDUP_OVER_REWRITES = 1.02
CORES_PER_SITE, MAX_SITES_IN_STEP = 4, 4  # most batches have four to a dozen kernels


@dataclass
class InductorBackend(Backend[RegionSite, Candidate]):
    pruner: FolderPruner

    def __post_init__(self) -> None:
        super().__post_init__()
        self._profiled: Capture | None = None
        self._min_confirm_s = 0.0

    def profile(self) -> Capture:
        """Compile and profile the model, the first time that this is called."""
        if not self._profiled:
            if self.checkout.read(self.target.path) is None:
                raise BadInput(f"{self.target.path} does not exist")
            self.pool = self.workers.enter_context(open_pool(self.workspace))
            if is_refresh := self.pruner.is_refreshing(self.target):
                self.pool.start_gates()
            self.workspace.clock.say(f"compiling and profiling {self.target.name}")
            started_s = self.workspace.clock.elapsed_s
            self._profiled = capture_model(self.pool.runner, self.checkout, self.target, is_refresh)
            self._capture_s = self.workspace.clock.elapsed_s - started_s
            self._compile_s = self._profiled.compile_s  # a rewritten model's is from the cache
            if warning := warn_of_idle_gpu(self._profiled.call_ms, self._profiled.busy_ms):
                self.workspace.clock.say(warning)
        return self._profiled

    def build_on(self, rewritten: Checkout, confirm_s: float) -> None:
        """Search the kernels that are left under rewrites, whose gates took `confirm_s`."""
        self.checkout = rewritten  # the baseline stays
        # If the budget ends here, the result has this profile. The rewrites may change its calls.
        self._open(replace(self.profile(), library_calls=()))
        if self.workspace.clock.left_s < budget.MIN_KERNEL_STAGE * confirm_s:
            raise OutOfTime("the rewrites left too little time to search and confirm kernels")
        self._min_confirm_s = budget.KERNELS_CONFIRM * confirm_s
        self.pool.start_compiler()
        self.wanted_speedup = min(self.wanted_speedup, SPEEDUP_OVER_REWRITES)
        self.workspace.clock.say(f"compiling and profiling {self.target.name}, rewritten")
        self._profiled = capture_rewritten(self.pool.runner, rewritten, self.target, self.profile())

    def capture(self) -> Sequence[RegionSite]:
        capture = self.profile()
        outdated, competes = self.find_outdated(capture), self.settings.library_calls == "compete"
        entries = [record for record in outdated if isinstance(record, Entry)]
        if competes or any(entry.library for entry in entries):
            capture = capture.with_library_regions()
        self._open(capture := weigh_host(capture))
        growth = self.settings.max_memory_growth
        self.sites = {each.id: RegionSite(each, capture, growth) for each in capture.regions}
        if capture.too_large:
            raise Stop("unmeasured", "no-gpu", f"there is no GPU, and {capture.too_large}")
        sites = [site for site in self.sites.values() if competes or not site.region.library]
        places = self.pruner.places
        self._existing = ExistingReplacements(self.checkout, self.target, capture, sites, places)
        had = {it.name for it in folders.rewrites_in(self.baseline, patch.folder_of(capture))}
        rewritten = sum(match.applied in had for match in capture.matches)
        self.pruner.survey(self.target, capture, self._existing.count + rewritten)
        if outdated and self.sites:
            self._renew(entries)
        else:
            require_headroom(capture, sites, self.wanted_speedup)
        self._existing.measure(self.evaluator)
        return self._existing.open_sites()

    def _open(self, capture: Capture) -> None:
        self.open_search(self.pool, capture.environment)
        self._capture, self._renewer = capture, Renewer(self.evaluator, capture)

    def find_outdated(self, capture: Capture) -> list[Record]:
        """Return the records of other versions that a refresh is to renew, with no search."""
        if not self.pruner.is_refreshing(self.target):
            return []
        here, checkout = capture.environment, self.baseline
        records = folders.records_in(checkout, patch.folder_of(capture))
        ours = (it for it in records if folders.belongs_to(checkout, it, self.target, here))
        return [record for record in ours if not record.is_for_versions(here)]

    def _renew(self, outdated: Sequence[Entry]) -> None:
        """Rebuild the entries, and leave to the rules and the agents only what that loses."""
        renewer, folder = self._renewer, patch.folder_of(self._capture)
        renewer.rebuild(self.checkout, folder, outdated, [*self.sites.values()])
        renewer.prove(self.stage)
        self._existing.add_renewed(renewer.winners, renewer.needs_search)
        if not self._existing.open_sites():
            self.settings = replace(self.settings, llm=None)

    def proposers(self, site: RegionSite) -> Sequence[RegionProposer]:
        if self.settings.schedule:
            return () if site.region.library else (reschedule.propose,)
        return LIBRARY_PROPOSERS if site.region.library else PROPOSERS

    def count_sites_in_step(self) -> int:
        """Runs that share a GPU also share its machine's cores, and leave none to spare."""
        if self.workspace.host.gpu_lock or not self._capture.environment.gpu:
            return 1
        return min(MAX_SITES_IN_STEP, math.ceil(len(os.sched_getaffinity(0)) / CORES_PER_SITE))

    def choose_for_agents(self, winners: Sequence[RegionWinner]) -> Sequence[RegionSite]:
        return headroom.choose(self._capture, self._existing.open_sites(), winners)

    def subject(self, site: RegionSite, winners: Sequence[RegionWinner]) -> subject.RegionSubject:
        alike = headroom.find_relatives(site, self._existing.open_sites(), winners)
        return subject.RegionSubject(site, self.evaluator, winners, alike)

    def estimate_confirm_s(self) -> float:
        capture = self.profile()
        compiles = CONFIRM_COMPILES if capture.environment.gpu else INTERPRETED_CONFIRM_COMPILES
        needed_s = CONFIRM_BASE_S + compiles * capture.compile_s
        needed_s += CONFIRM_CALLS * roofline.whole_ms(capture) / 1e3
        if self.target.commands:  # it runs again, up to the model's call
            needed_s += self._capture_s - capture.compile_s
        if may_be_launch_bound(capture):
            needed_s += SECOND_PROCESS_SHARE * needed_s
        if self.is_rehearsed and capture.environment.gpu:
            needed_s += 2 * self._capture_s
        needed_s = max(needed_s, self._min_confirm_s)
        if sum(len(region.kernels) == 1 for region in capture.regions) >= MANY_KERNELS:
            needed_s += budget.BISECTION_SHARE * self.workspace.clock.left_s
        return needed_s

    def select(self, winners: Sequence[RegionWinner]) -> Sequence[RegionWinner]:
        winners = self._existing.contest(winners)
        if winners or not self._existing.count:
            return winners
        reason = "nothing was found to beat the replacements that it has"
        raise Stop("kept" if self._capture.environment.gpu else "unmeasured", "no-gain", reason)

    def expected_speedup(self, winners: Sequence[RegionWinner]) -> float | None:
        saved_ms = sum(winner.saving_ms for winner in winners) - self._existing.displaced_ms
        capture = self._capture
        return roofline.speedup_from(capture, saved_ms) if capture.environment.gpu else None

    def stage(self, winners: Sequence[RegionWinner]) -> staged.StagedModel:
        if loading := self._renewer.get_staged(winners):
            return loading
        return staged.stage(self.evaluator, self.checkout, self._capture, winners, self.baseline)

    def list_for_rehearsal(self, winners: Sequence[RegionWinner]) -> Sequence[str]:
        if not self.is_rehearsed:
            return ()
        had, has = (
            {entry.name for entry in folders.rewrites_in(it, patch.folder_of(self._capture))}
            for it in (self.baseline, self.checkout)
        )
        return [*map(patch.entry_name, winners), *sorted(has - had)]

    def add_details(self, result: TargetResult, screened: Sequence[Trial]) -> TargetResult:
        capture, tried = self._capture, Counter(trial.region for trial in screened)
        shown = [site for site in self.sites.values() if len(site.kernels) == 1 or tried[site.id]]
        shown.sort(key=lambda site: -site.max_saving_ms)
        return replace(
            result,
            library_calls=capture.library_calls,
            regions=tuple(_summarize(site, tried[site.id]) for site in shown),
            inputs=capture.inputs,
            profile=_profile(replace(capture, compile_s=self._compile_s)),
            renewals=tuple(self._renewer.summarize()),
        )

    @staticmethod
    def describe(winner: RegionWinner) -> Replacement:
        region, candidate = winner.site.region, winner.candidate
        errors = [(each.baseline_error, each.optimized_error) for each in winner.examined.accuracy]
        return Replacement(
            region=region.id,
            kernels=region.kernels,
            file=str(patch.folder_of(winner.site.capture) / patch.file_name(winner)),
            proposer=candidate.recipe.proposer,
            description=candidate.description + _describe_range(winner),
            occurrences=len(region.starts),
            baseline_ms=winner.baseline_ms,
            optimized_ms=winner.time_ms,
            scratch_bytes=count_scratch_bytes(candidate.plan, region.size_names),
            library_call=library_calls.describe(region.library) if region.library else None,
            errors=max(errors, key=lambda pair: pair[1], default=None),
            by_algebra=candidate.plan.scheme == "algebra",
            recipe=candidate.recipe,
            name=patch.entry_name(winner),
            sources=region.sources,
        )


def require_headroom(capture: Capture, sites: Sequence[RegionSite], min_speedup: float) -> None:
    if capture.uses_cpp_wrapper:
        reason = "it is compiled with cpp_wrapper, whose launches cannot be replaced"
        raise Stop("kept", "no-sites", reason)
    if not sites:
        calls = ", ".join(call.name for call in capture.library_calls)
        does = f"only library calls ({calls})" if calls else "no kernel"
        reason = f"nothing to optimize: torch.compile generates {does} for it"
        if capture.other_launches:
            reason = "its Triton kernels are all templates, scans or hand-written, which are kept"
        raise Stop("kept", "no-sites", reason)
    if capture.time_ms is None:
        return
    speedup, bandwidth = speedup_at_roofline(capture), capture.environment.bandwidth_gbs
    at_best = (
        f"with its Triton kernels at the roofline ({bandwidth:,.0f} GB/s), "
        f"the call would be at most {speedup:.3f}x faster"
    )
    if speedup < min_speedup:
        raise Stop("kept", "roofline", f"nothing to gain: {at_best}")
    if not worth_tuning(sites, capture):
        too_thin = f"no kernel could save {roofline.MIN_SHARE:.1%} of it"
        raise Stop("kept", "roofline", f"spread too thin: {at_best}, but {too_thin}")


def _describe_range(winner: RegionWinner) -> str:
    if not winner.below:
        return ""
    low, high = winner.below[-1].region.pointers, winner.site.region.pointers
    at = max(range(len(high)), key=lambda at: math.prod(high[at].shape) - math.prod(low[at].shape))
    return f"; verified for {list(low[at].shape)} to {list(high[at].shape)}"


def _summarize(site: RegionSite, trials: int) -> RegionSummary:
    region, count = site.region, len(site.region.starts)
    on_gpu = region.time_ms, roofline.roofline_ms(site.capture, region)
    time_ms, roofline_ms = (ms and ms * count for ms in on_gpu)
    return RegionSummary(site.id, site.kernels, count, time_ms, roofline_ms, trials, region.sources)


def _profile(capture: Capture) -> Profile | None:
    if not capture.time_ms:
        return None
    return Profile(
        call_ms=roofline.whole_ms(capture),
        limit=speedup_at_roofline(capture),
        compile_s=capture.compile_s,
        limit_competing=speedup_at_roofline(weigh_host(capture.with_library_regions())),
        busy_ms=capture.busy_ms,
        eager_ms=capture.eager_ms,
    )

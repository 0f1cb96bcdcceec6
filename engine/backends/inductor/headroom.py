"""What the rules have left to gain in a model's regions, and so which ones the agents get."""

import logging
from collections.abc import Sequence

from kernelopt.engine.backends.inductor import launch_costs, relatives
from kernelopt.engine.backends.inductor.site import RegionSite, RegionWinner
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Library
from kernelopt.engine.search import roofline

log = logging.getLogger(__name__)

MAX_SITES = 8
MIN_SHARE = 0.02  # of the call's time, that a region could still save
MIN_OF_THE_FIRST = 0.3  # a region with less to gain than this is not worth a share of tokens
# A library call's roofline is cuBLAS at its best, which a Triton GEMM stays this far from.
LIBRARY_ROOFLINE_RATIO = 1.15


def choose(
    capture: Capture, sites: Sequence[RegionSite], winners: Sequence[RegionWinner]
) -> list[RegionSite]:
    """Choose disjoint sites with the most left to gain, counting their relatives' too.

    A shorter one is likelier to work.
    """
    left = _rank(sites, winners)
    groups = [(sum(left[site] for site in alike), alike) for alike in relatives.group(left)]
    if capture.environment.gpu:
        most_ms = max((ms for ms, _ in groups), default=0.0)
        min_ms = max(MIN_SHARE * roofline.whole_ms(capture), MIN_OF_THE_FIRST * most_ms)
        groups = [(ms, alike) for ms, alike in groups if ms >= min_ms]
    chosen, taken = [], set[object]()
    for _, alike in sorted(groups, key=lambda it: -it[0] / len(it[1][0].kernels) ** 0.25):
        if taken.isdisjoint(alike[0].calls):
            chosen.append(alike[0])
            taken.update(*(site.calls for site in alike))
    return chosen[:MAX_SITES]


def find_relatives(
    site: RegionSite, sites: Sequence[RegionSite], winners: Sequence[RegionWinner]
) -> list[RegionSite]:
    """Return the site's relatives that have something left to gain, the most first."""
    family = [other for other in sites if other.region.family == site.region.family]
    return relatives.group([site, *_rank(family, winners)])[0][1:]


def _rank(sites: Sequence[RegionSite], winners: Sequence[RegionWinner]) -> dict[RegionSite, float]:
    """Return what each site could still save, the most first. Without a GPU, count its launches."""
    left = {
        site: _estimate_saving_ms(site) - sum_saved_ms(site, winners)
        if site.capture.environment.gpu
        else float(len(site.kernels))
        for site in sites
    }
    return {site: left[site] for site in sorted(left, key=lambda it: -left[it]) if left[site] > 0}


def _estimate_saving_ms(site: RegionSite) -> float:
    """Return the most that a draft could save in the whole call, over the compiler's code."""
    if not site.region.library:
        return site.max_saving_ms
    if not _can_fuse(site, site.region.library):
        return 0.0
    return ((site.time_ms or 0.0) - LIBRARY_ROOFLINE_RATIO * find_limit_ms(site)) * site.weight


def _can_fuse(site: RegionSite, call: Library) -> bool:
    """Tell whether the launches around the call could be hidden in it, as its roofline assumes.

    A compute-bound call needs its own tiles, which suit only what the rules could fuse too.
    """
    region, rate = site.region, site.capture.environment.operations_per_byte
    if (
        region.baseline.steps
        and library_calls.estimate_cost_in_bytes(call, rate) > region.bytes_moved
    ):
        try:
            read_call_site(region)
        except Unsupported as reason:
            log.debug("the agents pass over %s: %s", site.name, reason)
            return False
    return True


def find_limit_ms(site: RegionSite) -> float:
    """Return the roofline of a draft, which may not put fp32 on tensor cores as fp16x3 does."""
    call = site.region.library
    if site.roofline_ms and call and call.result.dtype == "float32" and not call.allows_tf32:
        launch_ms = launch_costs.for_plan_ms(site.capture, site.region)
        return max(site.roofline_ms, library_calls.estimate_fp32_ms(call) + launch_ms)
    return site.roofline_ms or 0.0


def sum_saved_ms(site: RegionSite, winners: Sequence[RegionWinner]) -> float:
    """Return the saving of the winners that a replacement of this site would displace."""
    return sum(winner.saving_ms for winner in winners if winner.site.calls & site.calls)

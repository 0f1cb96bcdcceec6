"""Reads a capture: where could time be saved, and is it worth looking?"""

from kernelopt.engine.core import library_calls
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Region

# A region that could save less than this share of the GPU's time is not searched.
LEAST_SHARE = 0.002
# The bandwidth limit is an estimate; nothing is this close to it by skill alone.
AT_THE_LIMIT = 1.02


def limit_ms(capture: Capture, region: Region) -> float | None:
    """One occurrence as a single launch that moves each byte once at the card's bandwidth.

    A library call's arithmetic may take longer than that.
    """
    bandwidth = capture.environment.bandwidth_gbs
    if region.time_ms is None or not bandwidth:
        return None
    call, rate = region.library, capture.environment.operations_per_byte
    cost = max(region.bytes_moved, library_calls.estimate_cost_in_bytes(call, rate) if call else 0)
    return min(region.time_ms, capture.launch_ms + cost / bandwidth / 1e6)


def saving_ms(capture: Capture, region: Region) -> float:
    return ((region.time_ms or 0.0) - (limit_ms(capture, region) or 0.0)) * region.weight


def whole_ms(capture: Capture) -> float:
    return max(capture.time_ms or 0.0, capture.call_ms or 0.0)


def speedup_from(capture: Capture, saved_ms: float) -> float:
    return whole_ms(capture) / max(whole_ms(capture) - saved_ms, 1e-9)


def speedup_at_the_limit(capture: Capture) -> float:
    savings = {region: saving_ms(capture, region) for region in capture.regions}
    return speedup_from(capture, sum(savings[region] for region in disjoint(savings)))


def worth_searching(capture: Capture) -> list[Region]:
    """By the time that each could save."""
    if capture.time_ms is None:  # without a GPU every region gets its turn
        return sorted(capture.regions, key=lambda region: len(region.kernels))
    least = LEAST_SHARE * capture.time_ms
    regions = [region for region in capture.regions if saving_ms(capture, region) >= least]
    return sorted(regions, key=lambda region: -saving_ms(capture, region))


def why_not_search(capture: Capture, min_speedup: float) -> str | None:
    if capture.uses_cpp_wrapper:
        return "it is compiled with cpp_wrapper, whose launches cannot be replaced"
    if not capture.regions:
        if capture.other_launches:
            return "its Triton kernels are all templates, scans or hand-written, which are kept"
        calls = ", ".join(call.name for call in capture.library_calls)
        does = f"only library calls ({calls})" if calls else "no kernel"
        return f"nothing to optimise: torch.compile generates {does} for it"
    if capture.time_ms is None:
        return None
    limit = speedup_at_the_limit(capture)
    bandwidth = f"{capture.environment.bandwidth_gbs:,.0f} GB/s"
    at_best = (
        f"with its Triton kernels at the card's {bandwidth}, "
        f"the call would be at most {limit:.3f}x faster"
    )
    if limit < min_speedup:
        return f"nothing to gain: {at_best}"
    if not worth_searching(capture):
        return f"spread too thin: {at_best}, but no kernel could save {LEAST_SHARE:.1%} of it"
    return None


def disjoint(savings: dict[Region, float]) -> list[Region]:
    """Regions that share no launch, chosen greedily in two ways, whichever saves more."""

    def greedy(order: list[Region]) -> list[Region]:
        chosen: list[Region] = []
        taken: set[int] = set()
        for region in order:
            if taken.isdisjoint(region.calls):
                chosen.append(region)
                taken |= region.calls
        return chosen

    by_total = sorted(savings, key=lambda region: -savings[region])
    by_launch = sorted(savings, key=lambda region: -savings[region] / len(region.kernels))
    return max(greedy(by_total), greedy(by_launch), key=lambda rs: sum(savings[r] for r in rs))

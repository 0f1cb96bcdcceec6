"""Estimates the host's time to queue a region's work, as far as the model's call waits for it.

In a launch-bound call, one launch in the place of three gains more than any faster kernel.
"""

from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import LaunchPlan, Region
from kernelopt.engine.gates.performance import LAUNCH_BOUND_SHARE
from kernelopt.engine.search import roofline

# What a replacement costs the host, in launches of Inductor's.
DISPATCH = 0.5
LIBRARY_GUARD = 0.5  # it checks the call's tensors, and allocates the result
LAUNCH, LAUNCH_WITH_TMA = 0.5, 1.0
SCRATCH = 0.25
# Queueing a call takes up to this many times its launches alone. Past that, the host may only be
# waiting for the GPU, as in `.item()`.
MAX_HOST_FACTOR = 2.0


def weigh_host(capture: Capture) -> float:
    """Return how much of the host's time counts: none while the GPU hides it, and at most all."""
    host_ms = min(capture.host_ms, MAX_HOST_FACTOR * capture.host_costs.total_ms)
    share = host_ms / capture.call_ms if capture.call_ms else 0.0
    return min(1.0, max(0.0, share - LAUNCH_BOUND_SHARE) / (1 - LAUNCH_BOUND_SHARE))


def for_baseline_ms(capture: Capture, region: Region) -> float:
    costs = capture.host_costs
    queued = (costs.library_ms.get(name, costs.launch_ms) for name in region.kernels)
    return weigh_host(capture) * sum(queued)


def for_plan_ms(capture: Capture, region: Region, plan: LaunchPlan | None = None) -> float:
    """Return the cost of a replacement. Without a plan, that is the least: of a single launch."""
    costs, launches, library_ms = capture.host_costs, LAUNCH, 0.0
    if plan:
        uses_tma = (any(argument.rows for argument in step.arguments) for step in plan.steps)
        launches = sum(LAUNCH_WITH_TMA if it else LAUNCH for it in uses_tma)
        launches += SCRATCH * bool(plan.scratch)
        if plan.library:
            library_ms = sum(costs.library_ms.get(name, 0.0) for name in region.kernels)
    launches += DISPATCH + LIBRARY_GUARD * bool(region.library)
    return weigh_host(capture) * (launches * costs.launch_ms + library_ms)


def for_launch_ms(capture: Capture) -> float:
    """Return what one more launch adds to a replacement."""
    return weigh_host(capture) * LAUNCH * capture.host_costs.launch_ms


def for_call_ms(capture: Capture) -> float:
    """Return the whole call as its regions are counted: the GPU's time and the host's together."""
    both_ms = (capture.time_ms or 0.0) + weigh_host(capture) * capture.host_ms
    return max(roofline.whole_ms(capture), both_ms)


def shorten_ms(capture: Capture, saved_ms: float) -> float:
    """Return how much shorter such a saving makes the call, in which GPU and host overlap."""
    return saved_ms * roofline.whole_ms(capture) / (for_call_ms(capture) or 1.0)

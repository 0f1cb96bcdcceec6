"""Estimates the host's time to queue a region's work, as far as the model's call waits for it.

In a launch-bound call, one launch in the place of three gains more than any faster kernel.
"""

from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import LaunchPlan, Region
from kernelopt.engine.search import roofline

# What a replacement costs the host, in launches of Inductor's.
DISPATCH = 0.5
LIBRARY_GUARD = 0.5  # it checks the call's tensors, and allocates the result
LAUNCH, LAUNCH_WITH_TMA = 0.5, 1.0
SCRATCH = 0.25
# Queueing a call takes up to this many times its launches alone. Past that, the host may only be
# waiting for the GPU, as in `.item()`.
MAX_HOST_FACTOR = 2.0


def estimate_hidden_share(capture: Capture, gpu_saving_ms: float) -> float:
    """Return the share of the GPU's possible saving that the host's time would hide."""
    host_ms = min(capture.host_ms, MAX_HOST_FACTOR * capture.host_costs.total_ms)
    least_gpu_ms = max(0.0, (capture.busy_ms or capture.time_ms or 0.0) - gpu_saving_ms)
    hidden_ms = max(0.0, host_ms - least_gpu_ms)
    return hidden_ms / max(hidden_ms, gpu_saving_ms) if hidden_ms else 0.0


def for_baseline_ms(capture: Capture, region: Region) -> float:
    costs = capture.host_costs
    queued = (costs.library_ms.get(name, costs.launch_ms) for name in region.kernels)
    return capture.host_weight * sum(queued)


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
    return capture.host_weight * (launches * costs.launch_ms + library_ms)


def for_launch_ms(capture: Capture) -> float:
    """Return what one more launch adds to a replacement."""
    return capture.host_weight * LAUNCH * capture.host_costs.launch_ms


def estimate_shown_share(capture: Capture) -> float:
    """Return the share of a region's saving that shows in the call, where GPU and host overlap."""
    whole_ms = roofline.whole_ms(capture)
    both_ms = (capture.time_ms or 0.0) + capture.host_weight * capture.host_ms
    return whole_ms / both_ms if both_ms > whole_ms else 1.0

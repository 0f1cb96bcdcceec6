"""The roofline model: how fast a region could be, given the GPU's bandwidth and arithmetic."""

from kernelopt.engine.core import library_calls
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Region

MIN_SHARE = 0.002  # a saving under this share of the call is not worth a search
AT_ROOFLINE = 1.02  # the roofline is an estimate, so a kernel this close has nothing left to gain


def roofline_ms(capture: Capture, region: Region) -> float | None:
    """Return the time of one launch that moves each of the region's bytes once.

    That is the memory-bound case. A library call may be compute-bound, and take longer.
    """
    bandwidth = capture.environment.bandwidth_gbs
    if region.time_ms is None or not bandwidth:
        return None
    call, rate = region.library, capture.environment.operations_per_byte
    cost = max(region.bytes_moved, library_calls.estimate_cost_in_bytes(call, rate) if call else 0)
    return min(region.time_ms, capture.launch_ms + cost / bandwidth / 1e6)


def whole_ms(capture: Capture) -> float:
    return max(capture.time_ms or 0.0, capture.call_ms or 0.0)


def speedup_from(capture: Capture, saved_ms: float) -> float:
    return whole_ms(capture) / max(whole_ms(capture) - saved_ms, 1e-9)

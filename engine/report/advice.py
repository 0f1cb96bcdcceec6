"""What would help a model more than faster kernels do. It holds no text from the repository."""

from dataclasses import dataclass

from kernelopt.engine.core.types import TargetResult
from kernelopt.engine.report.figures import milliseconds, ratio

CLEAR_LEAD = 1.05  # eager gets few calls, so a smaller lead may be noise
MUCH_IDLE = 0.2
HIDDEN_GAIN = 0.02  # of the call


@dataclass(frozen=True)
class _Pace:
    """Milliseconds, for one call of each case."""

    compiled: float
    eager: float | None
    busy: float | None  # how long the GPU works within the compiled call
    optimized: float | None = None
    optimized_busy: float | None = None
    surely_saved: float = 0.0  # by the lower bound, which falls when the host paces some calls


def advice(target: TargetResult) -> list[str]:
    pace = _pace(target)
    if pace is None:
        return []
    return [*filter(None, [_eager(pace, target.outcome == "improved"), _launches(pace)])]


def _pace(target: TargetResult) -> _Pace | None:
    """Gate 4's figures, if it ran, and otherwise the profile's."""

    def total(field: str) -> float | None:
        times = [getattr(case, field) for case in target.cases]
        return sum(times) if all(times) else None

    if compiled := total("baseline_ms"):
        fields = ("eager_ms", "baseline_busy_ms", "optimized_ms", "optimized_busy_ms")
        eager, busy, optimized, optimized_busy = map(total, fields)
        saved = sum(case.baseline_ms * (1 - 1 / case.speedup_low) for case in target.cases)
        return _Pace(compiled, eager, busy, optimized, optimized_busy, saved)
    profile = target.profile
    return _Pace(profile.call_ms, profile.eager_ms, profile.busy_ms) if profile else None


def _eager(pace: _Pace, is_shipped: bool) -> str | None:
    if not pace.eager or pace.compiled < CLEAR_LEAD * pace.eager:
        return None
    lead = (
        f"Eager PyTorch is {ratio(pace.compiled / pace.eager)} faster than torch.compile here: "
        f"{milliseconds(pace.eager)} against {milliseconds(pace.compiled)}."
    )
    if not is_shipped or not pace.optimized:
        return f"{lead} Consider not compiling this model."
    if pace.optimized <= pace.eager:
        return f"{lead} The replacements close that gap."
    return f"{lead} It beats the replacements too, so consider not compiling this model."


def _launches(pace: _Pace) -> str | None:
    if not pace.busy:
        return None
    idle, unseen = pace.compiled - pace.busy, ""
    if pace.optimized and pace.optimized_busy:
        saved, shown = pace.busy - pace.optimized_busy, pace.surely_saved
        if saved > 2 * max(0.0, shown) and saved - shown > HIDDEN_GAIN * pace.compiled:
            gain = ratio(pace.busy / pace.optimized_busy)
            unseen = (
                f" The new kernels make the GPU's part {gain} faster, and then it waits longer."
            )
    if idle <= 0 or (idle < MUCH_IDLE * pace.compiled and not unseen):
        return None
    return (
        f"Launches, not kernels, set the pace: the GPU works for {milliseconds(pace.busy)} of the "
        f"call's {milliseconds(pace.compiled)}.{unseen} Try `mode: reduce-overhead`, both in "
        "torch.compile and under the target's `compile:`."
    )

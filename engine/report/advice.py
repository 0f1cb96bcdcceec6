"""Advice says what would help a model more than faster kernels. It quotes no repository text."""

from kernelopt.engine.core.comparison import Setting, SettingTrial
from kernelopt.engine.core.types import TargetResult
from kernelopt.engine.report.figures import format_ms

MIN_EAGER_LEAD = 1.05  # eager is timed over few calls, so a smaller lead may be noise
MIN_IDLE_SHARE = 0.2  # of the call
MIN_HIDDEN_GAIN = 0.02  # of the call
MIN_GPU_SLOWDOWN = 1.02
_TRY_CUDA_GRAPHS = (
    "Try `mode: reduce-overhead`, both in torch.compile and under the target's `compile:`."
)
# How each setting is turned on, and its catch.
_SETTINGS: dict[Setting, tuple[str, str]] = {
    "cuda-graphs": (
        "`mode: reduce-overhead`",
        "each call overwrites the last one's outputs, and each new shape is recorded anew and "
        "holds memory",
    ),
    "freezing": (
        "`TORCHINDUCTOR_FREEZING=1`",
        "the weights become constants, so later changes to them have no effect",
    ),
}


def advise(target: TargetResult) -> list[str]:
    """Return advice from gate 4's times if it ran, and otherwise from the profile's."""
    if compiled := _sum_cases(target, "baseline_ms"):
        eager, busy = _sum_cases(target, "eager_ms"), _sum_cases(target, "baseline_busy_ms")
    elif profile := target.profile:
        compiled, eager, busy = profile.call_ms, profile.eager_ms, profile.busy_ms
    else:
        return []
    about_eager = _advise_compiling if target.compile_hint else _advise_eager
    advice = [about_eager(target, compiled, eager), _advise_cuda_graphs(target, compiled, busy)]
    advice.append(_warn_of_busier_gpu(target, busy))
    gains = (_advise_setting(trial) for trial in target.settings_tried if trial.is_gain)
    return [*filter(None, advice), *gains]


def warn_of_idle_gpu(call_ms: float | None, busy_ms: float | None) -> str:
    """Return what to tell a launch-bound model's author before the search begins, or ""."""
    if not call_ms or not busy_ms or call_ms - busy_ms < MIN_IDLE_SHARE * call_ms:
        return ""
    return f"{_describe_idle_gpu(call_ms, busy_ms)} Faster kernels may not show. {_TRY_CUDA_GRAPHS}"


def _advise_setting(trial: SettingTrial) -> str:
    switch, catch = _SETTINGS[trial.setting]
    return (
        f"With {switch}, a call took {format_ms(trial.tried_ms)} in place of "
        f"{format_ms(trial.baseline_ms)} ({trial.speedup:.2f}x). The catch: {catch}. Its results "
        "were not checked, and no patch or speedup here includes it."
    )


def _sum_cases(target: TargetResult, field: str) -> float | None:
    """Return the milliseconds for one call of each case, if every case was timed."""
    times = [getattr(case, field) for case in target.cases]
    return sum(times) if all(times) else None


def _advise_compiling(target: TargetResult, compiled: float, eager: float | None) -> str:
    """Compare the ways to run a model that is not compiled yet. Only the last gain is ours."""
    if not eager:
        return ""
    text = (
        f"A call takes {format_ms(eager)} in eager mode, as it runs now, and {format_ms(compiled)} "
        f"under torch.compile ({eager / compiled:.2f}x)."
    )
    if target.stop_cause == "not-compiled" and (optimized := _sum_cases(target, "optimized_ms")):
        text += f" Replacements make that {format_ms(optimized)}, which is kernelopt's share "
        text += f"({compiled / optimized:.2f}x)."
        compiled = optimized
    return text + " So compiling it does not pay." * (compiled >= eager)


def _advise_eager(target: TargetResult, compiled: float, eager: float | None) -> str:
    if not eager or compiled < MIN_EAGER_LEAD * eager:
        return ""
    lead = (
        f"Eager PyTorch is {compiled / eager:.2f}x faster than torch.compile here: "
        f"{format_ms(eager)} against {format_ms(compiled)}."
    )
    if target.outcome != "improved" or not (optimized := _sum_cases(target, "optimized_ms")):
        return f"{lead} Consider not compiling this model."
    if optimized <= eager:
        return f"{lead} The replacements close that gap."
    return f"{lead} It beats the replacements too, so consider not compiling this model."


def _advise_cuda_graphs(target: TargetResult, compiled: float, busy: float | None) -> str:
    """Suggest CUDA graphs if the GPU is often idle, or launch overhead hides a kernel's gain."""
    if not busy:
        return ""
    idle, hidden = compiled - busy, ""
    if optimized_busy := _sum_cases(target, "optimized_busy_ms"):
        saved = busy - optimized_busy
        # This uses the speedup's lower bound, which falls when some calls are launch-bound.
        shown = sum(case.baseline_ms * (1 - 1 / case.speedup_low) for case in target.cases)
        if saved > 2 * max(0.0, shown) and saved - shown > MIN_HIDDEN_GAIN * compiled:
            gain = busy / optimized_busy
            hidden = f" The new kernels are {gain:.2f}x faster, but launch overhead hides that."
            hidden += _describe_host(target)
    if idle <= 0 or (idle < MIN_IDLE_SHARE * compiled and not hidden):
        return ""
    remedy = _TRY_CUDA_GRAPHS
    if any(it.setting == "cuda-graphs" and not it.is_gain for it in target.settings_tried):
        remedy = "CUDA graphs were tried, and did not help."
    return f"{_describe_idle_gpu(compiled, busy)}{hidden} {remedy}"


def _warn_of_busier_gpu(target: TargetResult, busy: float | None) -> str:
    after = _sum_cases(target, "optimized_busy_ms")
    if target.outcome != "improved" or not busy or not after or after < MIN_GPU_SLOWDOWN * busy:
        return ""
    return (
        "The replacements gain by making fewer launches, but keep the GPU busy for "
        f"{format_ms(after)} in place of {format_ms(busy)}. "
        "Search again if you turn on CUDA graphs."
    )


def _describe_host(target: TargetResult) -> str:
    before, after = _sum_cases(target, "baseline_host_ms"), _sum_cases(target, "optimized_host_ms")
    if not before or not after:
        return ""
    return f" The CPU launches them in {format_ms(after)}, and the old ones in {format_ms(before)}."


def _describe_idle_gpu(call_ms: float, busy_ms: float) -> str:
    shares = f"{format_ms(busy_ms)} of the call's {format_ms(call_ms)}"
    return f"This model is launch-bound: the GPU is busy for {shares}."

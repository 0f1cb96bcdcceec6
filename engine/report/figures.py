"""These functions format the numbers in a report."""

from kernelopt.engine.core.types import CaseTiming


def format_interval(case: CaseTiming) -> str:
    return f"{case.speedup_low:.2f}x to {case.speedup_high:.2f}x"


def format_ms(time_ms: float | None) -> str:
    if time_ms is None:
        return "not measured"
    return f"{time_ms:.0f} ms" if time_ms >= 99.95 else f"{time_ms:#.3g} ms"


def format_bytes(size: int | None) -> str:
    if size is None:
        return "not measured"
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"

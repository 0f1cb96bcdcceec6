"""Numbers as a report gives them."""

from kernelopt.engine.core.types import CaseTiming


def interval(case: CaseTiming) -> str:
    return f"{ratio(case.speedup_low)} to {ratio(case.speedup_high)}"


def ratio(speedup: float) -> str:
    return f"{speedup:.2f}x"


def milliseconds(time_ms: float | None) -> str:
    if time_ms is None:
        return "not measured"
    return f"{time_ms:.0f} ms" if time_ms >= 99.95 else f"{time_ms:#.3g} ms"


def memory(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "not measured"
    return (
        f"{size_bytes / 2**30:.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"
    )

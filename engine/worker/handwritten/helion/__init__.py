"""The worker's adapter for `@helion.kernel` functions. Each is its own launching function."""

from kernelopt.engine.worker.handwritten.helion.calls import (
    fingerprint,
    function,
    in_float64,
    unedited,
    watch,
)
from kernelopt.engine.worker.handwritten.helion.ranking import answer

__all__ = ["answer", "fingerprint", "function", "in_float64", "unedited", "watch"]

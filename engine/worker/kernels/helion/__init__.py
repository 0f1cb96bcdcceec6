"""The worker's adapter for `@helion.kernel` functions. Each is its own launching function."""

from kernelopt.engine.worker.kernels.helion.calls import function, in_float64, watch
from kernelopt.engine.worker.kernels.helion.ranking import answer

__all__ = ["answer", "function", "in_float64", "watch"]

"""Adapts the worker to `@helion.kernel` functions. Each is its own launching function."""

from kernelopt.engine.worker.handwritten.helion.calls import (
    fingerprint,
    load_function,
    strip_edits,
    use_float64,
    watch,
)

__all__ = ["fingerprint", "load_function", "strip_edits", "use_float64", "watch"]

"""Imported by a test's model, this makes its worker take the paths that need a GPU.

Kernels still run in the interpreter. Only the clock is made up: it moves by a fixed step with each
launch, which is shorter for a replacement.
"""

import functools
import platform

import torch
import triton
from triton.runtime.interpreter import GridExecutor

from kernelopt.engine.types import Environment
from kernelopt.engine.worker import device

COMPILERS_MS, REPLACEMENT_MS, READING_MS = 8.0, 4.0, 0.001


class Clock:
    ms = 0.0

    @classmethod
    def read(cls):
        cls.ms += READING_MS
        return cls.ms


class Event:
    def __init__(self, enable_timing):
        self.ms = None

    def record(self):
        self.ms = Clock.read()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.ms - self.ms


def launch(self, *args, stock=GridExecutor.__call__, **kwargs):
    Clock.ms += REPLACEMENT_MS if self.fn.__name__.startswith("kernelopt") else COMPILERS_MS
    return stock(self, *args, **kwargs)


versions = (str(torch.__version__), triton.__version__, platform.python_version())
GridExecutor.__call__ = launch
device.has_gpu = lambda: True
device.current = functools.partial(torch.device, "cpu")
device.stream = lambda: 0
device.environment = lambda: Environment(*versions, "a pretend GPU", 90, 4000.0)
device.l2_bytes = lambda: 1 << 12
device._now = lambda: Clock.read() / 1e3
device._synchronize = lambda: None
torch.cuda.Event = Event
torch.cuda._sleep = lambda cycles: None
torch.cuda.reset_peak_memory_stats = lambda: None
torch.cuda.max_memory_allocated = lambda: 1 << 24
torch.cuda.memory_stats = lambda: {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 8}

"""Imported by a test's model, this makes its worker take the paths that need a GPU.

Kernels still run in the interpreter. Only the clock is made up: it moves by a fixed step with each
launch, which is shorter for a replacement.
"""

import functools
import platform

import torch
import triton
from triton.runtime.interpreter import GridExecutor

from kernelopt.engine.core.types import Environment
from kernelopt.engine.worker.system import device

COMPILERS_MS, REPLACEMENT_MS, READING_MS = 8.0, 4.0, 0.001


class Clock:
    ms = 0.0
    queued_ms = 0.0  # how far the GPU is behind the host
    launch_ms = 0.0  # if a model sets this, the host spends as much more on each launch
    launching_ms = 0.0  # in all, which no event sees
    is_launch_bound = False  # if a model sets this, the host takes as long as the kernels

    @classmethod
    def read(cls):
        cls.ms += READING_MS
        return cls.ms

    @classmethod
    def synchronize(cls):
        cls.queued_ms = 0.0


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
    kernel_ms = REPLACEMENT_MS if self.fn.__name__.startswith("kernelopt") else COMPILERS_MS
    Clock.ms += kernel_ms
    Clock.launching_ms += Clock.launch_ms
    Clock.queued_ms += 0.0 if Clock.is_launch_bound else kernel_ms
    return stock(self, *args, **kwargs)


versions = (str(torch.__version__), triton.__version__, platform.python_version())
GridExecutor.__call__ = launch
device.has_gpu = lambda: True
device.current = functools.partial(torch.device, "cpu")
device.stream = lambda: 0
device.environment = lambda: Environment(*versions, "a pretend GPU", 90, 4000.0, 132)
device.operations_per_byte = lambda: 200.0
device.l2_bytes = lambda: 1 << 12
device._now = lambda: (Clock.read() + Clock.launching_ms - Clock.queued_ms) / 1e3
device._synchronize = Clock.synchronize
torch.cuda.Event = Event
torch.cuda._sleep = lambda cycles: None
torch.cuda.reset_peak_memory_stats = lambda: None
torch.cuda.max_memory_allocated = lambda: 1 << 24
torch.cuda.memory_stats = lambda: {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 8}

"""Holds the lock of a shared GPU during each request, except while the worker compiles.

Only a timing needs the GPU to itself. Other work shares it, and takes the lock for itself as soon
as it starts to time something.
"""

import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch

from kernelopt.engine.core import protocol
from kernelopt.engine.core.comparison_protocol import LoadSide, ProfileSide
from kernelopt.engine.core.edit_protocol import Record, Rehearse
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import cores, device, variants

MAX_IDLE_BYTES = 1 << 30
MAX_BYTES_UNLOCKED = 8 << 30  # with more in use, the next run might not fit beside this one
MIN_FREE_SHARE = 0.25  # of the GPU's memory, for a worker to go ahead beside another's turn
CALL_GROWTH = 4  # a first call may take this many times the memory that the model holds


class Access(enum.IntEnum):
    """Each kind of access includes those before it."""

    SHARE = enum.auto()  # mostly the host's work, such as a build or a first call
    TURN = enum.auto()  # much memory, but no quiet: it runs beside shares only
    ALONE = enum.auto()


LINES = {
    Access.SHARE: protocol.ACQUIRE_SHARED_GPU_LOCK,
    Access.TURN: protocol.ACQUIRE_GPU_TURN,
    Access.ALONE: protocol.ACQUIRE_GPU_LOCK,
}
# Any other request has the GPU alone.
_NEEDS: dict[type, Access] = {
    protocol.Describe: Access.SHARE,
    LoadSide: Access.SHARE,
    ProfileSide: Access.SHARE,
    protocol.CaptureModel: Access.SHARE,
    protocol.LoadPatched: Access.SHARE,
    protocol.SwapPatch: Access.SHARE,
    protocol.ScreenMatch: Access.SHARE,
    protocol.SanitizePlan: Access.SHARE,
    protocol.SanitizeForm: Access.SHARE,
    protocol.ExamineMatch: Access.TURN,
    protocol.ExamineRegion: Access.TURN,
    protocol.ExamineModel: Access.TURN,
}


def read_clock() -> float:
    """Return the seconds of a clock that stops, as the budget's does, while the lock is awaited."""
    return time.monotonic() - GpuLock.waited_s


class GpuLock:
    """The engine owns the lock file, and this asks it for the lock over the request channel."""

    installed: "GpuLock | None" = None  # in this process
    waited_s = 0.0  # by this process

    def __init__(self, stream: BinaryIO, needed: Access = Access.ALONE) -> None:
        self._stream = stream
        self._holder: threading.Thread | None = None  # the last to acquire it, while it is held
        self._needed = needed  # by the request
        self._access = Access.ALONE  # of the holder
        self.is_kept = False  # whether it stays held until the next request
        self._is_closed = False
        os.register_at_fork(after_in_child=self._disown)  # Helion's tuner compiles in forks
        torch.set_num_threads(1)  # more would spin for each other on those few cores

    def acquire(self, access: Access | None = None) -> None:
        """Hold the lock with at least this access, or by default with what the request needs."""
        if self._is_closed:
            return
        if access and access > self._access:
            self.release()
        if not self._holder:
            self._access = access or self._choose_access()
            asked = time.monotonic()
            self._send(LINES[self._access])
            self._stream.readline()
            GpuLock.waited_s += time.monotonic() - asked
            if self._access > Access.SHARE:
                cores.move_threads(to_reserved=True)
        self._holder = threading.current_thread()

    def _choose_access(self) -> Access:
        if torch.backends.cudnn.benchmark:  # then any first call times cuDNN's algorithms
            return Access.ALONE
        if self._needed > Access.SHARE or device.current().type != "cuda":
            return self._needed
        with ignoring("asking a GPU that may be full for its free memory", RuntimeError):
            free, total = torch.cuda.mem_get_info()
            if free > MIN_FREE_SHARE * total + CALL_GROWTH * torch.cuda.memory_allocated():
                return Access.SHARE
        return Access.TURN

    def release(self) -> None:
        if self._holder:
            idle_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if device.is_usable() and idle_bytes > MAX_IDLE_BYTES:
                torch.cuda.empty_cache()
            cores.move_threads(to_reserved=False)
            self._holder = None
            self._send(protocol.RELEASE_GPU_LOCK)

    def close(self) -> None:
        """Release the lock for good. The compilers' hooks stay, and do nothing."""
        self.release()
        self._disown()

    def _disown(self) -> None:
        self._holder, self._is_closed = None, True

    def _send(self, line: bytes) -> None:
        self._stream.write(line)
        self._stream.flush()

    def install(self, handle: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Make the compilers release the lock, and return a `handle` that acquires it."""

        def handle_locked(request: Any) -> Any:
            runs_command = isinstance(request, (Record, Rehearse))  # which asks for itself
            self._needed = _NEEDS.get(type(request), Access.ALONE)
            if not runs_command and (torch.cuda.is_initialized() or not device.has_gpu()):
                self.acquire(self._choose_access())
            return handle(request)

        GpuLock.installed = self
        device.wait_for_quiet = lambda: self.acquire(Access.ALONE)
        self.release_while_compiling()
        variants.load = self._released()(variants.load)
        if not torch.cuda.is_initialized():
            compat.call_after_cuda_init(self._create_context)  # the user's imports come first
        return handle_locked

    def release_while_compiling(self) -> None:
        self._release_while_inductor_compiles()
        self._release_while_triton_compiles()

    def _create_context(self) -> None:
        """Create the CUDA context before locking, since that is slow and hardly uses the GPU."""
        with ignoring("creating a context on a GPU that may still be full", RuntimeError):
            torch.zeros(1, device=device.current())
        self.acquire()

    def _release_while_inductor_compiles(self) -> None:
        callbacks, triggers = compat.get_compile_callbacks(), compat.get_compile_triggers()

        def on_start(event: Any) -> None:
            if event.callback_trigger in (triggers.DYNAMO, triggers.LAZY_BACKWARD):
                self.release()

        callbacks.register_start_callback(on_start)
        callbacks.register_end_callback(lambda event: self.acquire())
        # Inductor times some choices as it compiles, and compiles some as it times.
        benchmarker = compat.get_benchmarker()
        benchmarker.benchmark_gpu = self._held()(benchmarker.benchmark_gpu)
        compat.wrap_config_compiles(self._released())

    def _release_while_triton_compiles(self) -> None:
        import triton
        import triton.testing

        triton.testing.do_bench = self._held()(triton.testing.do_bench)  # as its autotuner times
        stock, unlocked = triton.compile, self._released()(triton.compile)

        def compile_kernel(*args: Any, **kwargs: Any) -> Any:
            keeps_lock = self.is_kept or torch.cuda.memory_allocated() > MAX_BYTES_UNLOCKED
            return (stock if keeps_lock else unlocked)(*args, **kwargs)

        triton.compile = triton.compiler.compile = compile_kernel

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Have the GPU alone. A holder keeps it so afterwards, since more timings will follow."""
        restore = self.acquire if self._holder else self.release
        self.acquire(Access.ALONE)
        try:
            yield
        finally:
            restore()

    @contextlib.contextmanager
    def _released(self) -> Iterator[None]:
        # Inductor's autotuner compiles in a pool of threads, also while the holder is timing.
        if self._holder is not threading.current_thread():
            yield
            return
        access = self._access
        self.release()
        try:
            yield
        finally:
            self.acquire(access)

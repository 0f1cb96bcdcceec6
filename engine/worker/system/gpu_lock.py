"""The worker's side of a shared GPU. It holds the turn for a request, except while it compiles."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

import torch

from kernelopt.engine.core import protocol
from kernelopt.engine.core.edit_protocol import Record
from kernelopt.engine.worker.system import cores, device

MAX_IDLE_BYTES = 1 << 30
MAX_BYTES_UNLOCKED = 8 << 30  # with more in use, the next run might not fit beside this one


class GpuLock:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._holder: threading.Thread | None = None  # the last to ask, while the turn is ours
        self.is_kept = False  # for the next request too
        torch.set_num_threads(1)  # more would spin for each other on those few cores

    def take(self, *, shared: bool = False) -> None:
        if not self._holder:
            self._say(protocol.ACQUIRE_SHARED_GPU_LOCK if shared else protocol.ACQUIRE_GPU_LOCK)
            self._stream.readline()
            if not shared:
                cores.use_reserved()
        self._holder = threading.current_thread()

    def give_up(self) -> None:
        if self._holder:
            idle_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if device.is_usable() and idle_bytes > MAX_IDLE_BYTES:
                torch.cuda.empty_cache()
            cores.use_shared()
            self._holder = None
            self._say(protocol.RELEASE_GPU_LOCK)

    def _say(self, line: bytes) -> None:
        self._stream.write(line)
        self._stream.flush()

    def around(self, handle: Callable[[Any], Any]) -> Callable[[Any], Any]:
        from kernelopt.engine.worker.system import variants

        def in_turn(request: Any) -> Any:
            if isinstance(request, Record):  # most of a command's time goes to its imports
                self.take(shared=True)
            elif torch.cuda.is_initialized() or not device.has_gpu():
                self.take()
            return handle(request)

        self._leave_while_compiling()
        self._leave_while_triton_compiles()
        variants.load = self._away(variants.load)
        if not torch.cuda.is_initialized():
            torch.cuda._lazy_call(self._arrive)  # the user's imports come before that
        return in_turn

    def _arrive(self) -> None:
        """Making a context is slow and all but leaves the GPU idle, so it needs no turn."""
        with contextlib.suppress(RuntimeError):  # the GPU may be full until this turn comes
            torch.zeros(1, device=device.current())
        self.take()

    def _leave_while_compiling(self) -> None:
        from torch._dynamo.callback import CallbackTrigger, callback_handler
        from torch._inductor.runtime.benchmarking import benchmarker
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        compiles = (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD)

        def started(event: Any) -> None:
            if event.callback_trigger in compiles:
                self.give_up()

        callback_handler.register_start_callback(started)
        callback_handler.register_end_callback(lambda event: self.take())
        # Inductor times some choices as it compiles, and compiles some as it times.
        timer: Any = benchmarker
        tuner: Any = CachingAutotuner
        timer.benchmark_gpu = self._holding(timer.benchmark_gpu)
        tuner._precompile_config = self._away(tuner._precompile_config)

    def _leave_while_triton_compiles(self) -> None:
        import triton

        stock = triton.compile
        away = self._away(stock)

        def compile_away(*args: Any, **kwargs: Any) -> Any:
            stays = self.is_kept or torch.cuda.memory_allocated() > MAX_BYTES_UNLOCKED
            return (stock if stays else away)(*args, **kwargs)

        triton.compile = triton.compiler.compile = compile_away

    def _holding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            was_ours = bool(self._holder)
            self.take()
            try:
                return function(*args, **kwargs)
            finally:
                (self.take if was_ours else self.give_up)()

        return wrapped

    def _away(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # Inductor's tuner compiles in a pool of threads, also while the holder is timing.
            if self._holder is not threading.current_thread():
                return function(*args, **kwargs)
            self.give_up()
            try:
                return function(*args, **kwargs)
            finally:
                self.take()

        return wrapped

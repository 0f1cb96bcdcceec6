"""Lets several runs share a GPU: they compile side by side, and take turns to use it."""

import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO

from kernelopt.engine.core.clock import Clock

POLL_S = 0.005


class GpuLock:
    """A GPU lock is an `flock` on a file. The run's clock is stopped while it waits for it."""

    def __init__(self, lock_file: str, clock: Clock) -> None:
        self._lock_file, self._clock = Path(lock_file), clock
        self._held: BinaryIO | None = None

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def acquire(self, *, shared: bool = False) -> None:
        """Wait for the lock. Shared holders overlap, so they must not time anything."""
        with self._clock.stopped():
            while not self._held:
                file = self._lock_file.open("ab")
                try:
                    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                    self._held = file
                except BlockingIOError:  # another run holds it
                    file.close()
                    time.sleep(POLL_S)
                    self._clock.tick()

    def join(self, other: "GpuLock") -> None:
        """Hold the lock together with `other`, until either releases it."""
        other.acquire()
        assert other._held
        self._held = os.fdopen(os.dup(other._held.fileno()), "ab")

    def release(self) -> None:
        if self._held:
            fcntl.flock(self._held, fcntl.LOCK_UN)
            self._held.close()
        self._held = None

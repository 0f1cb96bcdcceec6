"""Lets several runs share a GPU: they compile side by side, and take turns to use it."""

import fcntl
import time
from pathlib import Path
from typing import BinaryIO

from kernelopt.engine.core.clock import Clock

POLL_S = 0.005


class GpuLock:
    """A run's clock stands still while it waits."""

    def __init__(self, lock_file: str, clock: Clock) -> None:
        self._lock_file, self._clock = Path(lock_file), clock
        self._held: BinaryIO | None = None

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def acquire(self, *, shared: bool = False) -> None:
        """Shared turns overlap each other, so nothing may be timed in one."""
        with self._clock.stopped():
            while not (self.is_held or self._try(fcntl.LOCK_SH if shared else fcntl.LOCK_EX)):
                time.sleep(POLL_S)
                self._clock.tick()

    def release(self) -> None:
        if self._held:
            fcntl.flock(self._held, fcntl.LOCK_UN)
            self._held.close()
        self._held = None

    def _try(self, mode: int) -> bool:
        file = self._lock_file.open("ab")
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._held = file
        return True

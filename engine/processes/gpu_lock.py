"""Lets several runs share a GPU: they compile side by side, and take turns to use it."""

import fcntl
import time
from pathlib import Path
from typing import BinaryIO

from kernelopt.engine.core import protocol
from kernelopt.engine.core.clock import Clock

POLL_S = 0.005


class GpuLock:
    """A GPU lock is an `flock` on a file. The run's clock is stopped while it waits for it."""

    def __init__(self, lock_file: str, clock: Clock) -> None:
        self._lock_file, self._clock = Path(lock_file), clock
        self._held: BinaryIO | None = None
        self._turn: BinaryIO | None = None

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def acquire(self, *, shared: bool = False, in_turn: bool = False) -> None:
        """Wait for the lock. Shared holders overlap, so they must not time anything.

        Of those that ask `in_turn`, because they need much memory, only one holds it at a time.
        """
        if in_turn and not (self._held or self._turn):
            self._turn = self._wait_for(Path(f"{self._lock_file}.turn"), fcntl.LOCK_EX)
        if not self._held:
            self._held = self._wait_for(self._lock_file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def serve(self, line: bytes) -> bool:
        """Act on a worker's line about the lock. Tell whether the worker awaits an answer."""
        if line == protocol.RELEASE_GPU_LOCK:
            self.release()
            return False
        shared, in_turn = line != protocol.ACQUIRE_GPU_LOCK, line == protocol.ACQUIRE_GPU_TURN
        self.acquire(shared=shared, in_turn=in_turn)
        return True

    def release(self) -> None:
        for file in filter(None, (self._held, self._turn)):
            fcntl.flock(file, fcntl.LOCK_UN)
            file.close()
        self._held = self._turn = None

    def _wait_for(self, path: Path, operation: int) -> BinaryIO:
        with self._clock.stopped():
            while True:
                file = path.open("ab")
                try:
                    fcntl.flock(file, operation | fcntl.LOCK_NB)
                    return file
                except BlockingIOError:  # another run holds it
                    file.close()
                    time.sleep(POLL_S)
                    self._clock.tick()

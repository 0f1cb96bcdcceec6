"""Lets several runs share a GPU: they compile side by side, and take turns to use it."""

from filelock import FileLock, Timeout

from kernelopt.engine.clock import Clock

POLL_S = 0.01
TICK_S = 1.0


class Turn:
    """A run's clock stands still while it waits."""

    def __init__(self, lock_file: str, clock: Clock) -> None:
        self._lock, self._clock = FileLock(lock_file), clock

    @property
    def is_ours(self) -> bool:
        return self._lock.is_locked

    def take(self) -> None:
        with self._clock.stopped():
            while not self.is_ours:
                try:
                    self._lock.acquire(TICK_S, POLL_S)
                except Timeout:
                    self._clock.tick()

    def give_up(self) -> None:
        self._lock.release(force=True)

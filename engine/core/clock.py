"""Keeps a run's time budget, and reports progress while it is spent."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

HEARTBEAT_S = 10.0


class OutOfTime(Exception):
    """The run's budget, or the current stage's share of it, is spent."""


class Clock:
    """A clock counts a run's seconds against its deadline, and knows the current activity."""

    def __init__(self, budget_s: float, progress: Callable[[str], None]) -> None:
        self._started = self._said_at = self._spoke_at = time.monotonic()
        self._stopped_s = 0.0
        self._deadline = budget_s
        self._progress = progress
        self._doing = "starting"
        self._owner = threading.current_thread()  # other threads' waits hold nothing up

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started - self._stopped_s

    @property
    def left_s(self) -> float:
        return self._deadline - self.elapsed_s

    def check(self) -> None:
        self.tick()
        if self.left_s <= 0:
            raise OutOfTime(f"the budget ran out after {self.elapsed_s:.0f} s, while {self._doing}")

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Bring the deadline forward to at most `seconds` from now, inside the block."""
        outer = self._deadline
        self._deadline = min(outer, self.elapsed_s + seconds)
        try:
            yield
        finally:
            self._deadline = outer

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            if threading.current_thread() is self._owner:
                self._stopped_s += time.monotonic() - started

    def say(self, doing: str) -> None:
        self._doing = doing
        self._said_at = self._spoke_at = time.monotonic()
        self._progress(doing)

    def tick(self) -> None:
        """Report progress during a long wait. The callback may raise to cancel the run."""
        is_due = time.monotonic() - self._spoke_at > HEARTBEAT_S
        if is_due and threading.current_thread() is self._owner:
            self._spoke_at = time.monotonic()
            self._progress(f"  still {self._doing} ({self._spoke_at - self._said_at:.0f} s)")

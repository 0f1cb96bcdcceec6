"""Watches a running worker from the engine: it caps the log, and enforces bubblewrap's limits."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.processes.supervisor.tree import SAMPLE_EVERY_S

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 8 << 20
_KEPT_LOG_BYTES = 1 << 20
_TRIM_EVERY_S = 0.05


class Watchdog:
    def __init__(self, log: Path) -> None:
        # Opened before the worker runs, which could put a link in the file's place.
        self.log = log.open("a+b", buffering=0)
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._repeat(self._trim_log, _TRIM_EVERY_S)

    def enforce(self, exceeded: Callable[[], str | None], kill: Callable[[], None]) -> None:
        def sample() -> None:
            if excess := exceeded():
                self._stopped.set()
                with ignoring(f"noting that {excess}", OSError):  # the disk is full
                    self.log.write(f"\n{excess}\n".encode())
                kill()

        self._repeat(sample, SAMPLE_EVERY_S)

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        if not self.log.closed:
            self._trim_log()
            self.log.close()

    def _repeat(self, action: Callable[[], None], every_s: float) -> None:
        def loop() -> None:
            while not self._stopped.wait(every_s):
                action()

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def _trim_log(self) -> None:
        """Keep only the end. The worker appends, so its next write lands after that."""
        size = os.fstat(self.log.fileno()).st_size
        if size > MAX_LOG_BYTES:
            end = os.pread(self.log.fileno(), _KEPT_LOG_BYTES, size - _KEPT_LOG_BYTES)
            self.log.truncate(0)
            with ignoring("keeping the end of a worker's log", OSError):  # the disk is full
                self.log.write(end)

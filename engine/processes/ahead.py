"""A request that a worker answers while the engine goes on with other workers."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import Request

log = logging.getLogger(__name__)

POLL_S = 0.1


class Ahead(threading.Thread):
    """Asking ahead only saves time. A request that fails this way is simply asked again."""

    def __init__(self, request: Request[Any], ask: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.request, self._ask = request, ask
        self.is_answered = self.is_cancelled = False
        self.reply: Any = None

    def run(self) -> None:
        try:
            self.reply = self._ask()
            self.is_answered = True
        except Exception:  # such as running out of memory beside the other workers
            log.debug("asking ahead for %s failed", type(self.request).__name__, exc_info=True)

    def wait(self, clock: Clock) -> None:
        while self.is_alive():
            self.join(POLL_S)
            clock.tick()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.join()

"""Writes kernelopt's log records to a file that the engine relays under `--verbose`."""

import logging
import os

from kernelopt.engine.core.protocol import DEBUG_LOG_VARIABLE
from kernelopt.engine.core.redaction import redact


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return " ".join([record.name, *redact(super().format(record)).split()])


def configure() -> None:
    """Keep the records apart from the user's logging. A file serves forks and commands alike."""
    logger, path = logging.getLogger("kernelopt"), os.environ.get(DEBUG_LOG_VARIABLE)
    logger.propagate = False
    logger.setLevel(logging.DEBUG if path else logging.WARNING)
    if path:
        logger.addHandler(handler := logging.FileHandler(path, "a", "utf-8", errors="replace"))
        handler.setFormatter(_OneLine())

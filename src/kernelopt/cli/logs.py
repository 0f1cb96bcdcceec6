"""Logging for the commands that print text. The service logs JSON instead."""

import logging

from kernelopt.engine import report


class _SafeFormatter(logging.Formatter):
    """A formatter that redacts secrets, and defuses commands to a terminal or an Actions runner."""

    def format(self, record: logging.LogRecord) -> str:
        return report.sanitize(super().format(record))


def configure(*, verbose: bool) -> None:
    """Print all warnings on stderr, and with `verbose` also kernelopt's own debug lines."""
    logging.lastResort = _stderr_handler(logging.WARNING, "%(message)s")
    if verbose:
        logger = logging.getLogger("kernelopt")
        logger.setLevel(logging.DEBUG)
        logger.handlers = [_stderr_handler(logging.DEBUG, "%(levelname)s %(name)s: %(message)s")]
        logger.propagate = False  # a root handler that a library installs would not redact


def _stderr_handler(level: int, line_format: str) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setLevel(level)
    handler.setFormatter(_SafeFormatter(line_format))
    return handler

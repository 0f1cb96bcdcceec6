"""Reads graph breaks and recompiles from Dynamo's log."""

import logging
import re
from pathlib import Path

from kernelopt.engine.core.comparison_protocol import CompileEvent
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import frames

MAX_REASON_LENGTH = 160

_RECOMPILE = re.compile(r"Recompiling function \S+ in (.+):(\d+)\n.*\n\s*- (?:[\d/]+: )?([^#\n]*)")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SUMMARY = re.compile(r"(.+)\n\s*Explanation:")


class CompileLog(logging.Handler):
    """This collects the events of every compile in the process from now on."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root
        self.events: list[CompileEvent] = []
        for logger in compat.enable_compile_logs():
            logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message.startswith("Graph break in user code"):
            places = _FRAME.findall(message.rpartition("User code traceback:")[2])
            summary = _SUMMARY.search(message)
            reason = summary[1].removeprefix("Graph Break Reason:") if summary else ""
            event = CompileEvent("graph-break", self._locate(places[::-1]), _shorten(reason))
        elif found := _RECOMPILE.match(message):
            stack = self._locate([(found[1], found[2])])
            event = CompileEvent("recompile", stack, _shorten(found[3]))
        else:
            return
        self.events.append(event)

    def _locate(self, places: list[tuple[str, str]]) -> tuple[str, ...]:
        paths = ((frames.locate(self._root, file), line) for file, line in places)
        return tuple(f"{path}:{line}" for path, line in paths if path)


def _shorten(reason: str) -> str:
    return reason.strip()[:MAX_REASON_LENGTH]

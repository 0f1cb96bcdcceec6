"""Finds the line of the user's code that a launch comes from, through Inductor's line map."""

import bisect
import functools
import inspect
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import frames

MAX_SOURCES = 8  # for a region; every layer of a model may share one

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.+)')


def get_stack_trace() -> str:
    """Return the stack, as Dynamo traced it, of the launch that a wrapper is making now."""
    line_maps = compat.get_line_maps()
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if line_map := line_maps.get(frame.f_code.co_filename):
            starts, traces = line_map
            at = bisect.bisect_right(starts, line)
            return (traces[at - 1] or "") if at else ""
    return ""


def find_sources(root: Path, traces: Iterable[str]) -> tuple[str, ...]:
    """Return each stack's innermost line in the checkout, as FILE:LINE."""
    found = (_find_innermost(root, trace) for trace in traces)
    return tuple(dict.fromkeys(filter(None, found)))[:MAX_SOURCES]


@functools.cache  # regions overlap, and each look reads the disk
def _find_innermost(root: Path, trace: str) -> str | None:
    return next(find_stack(root, trace), None)


def find_stack(root: Path, trace: str) -> Iterator[str]:
    """Yield a stack's lines in the checkout as FILE:LINE, innermost first."""
    # A cached graph has the stack of whichever checkout compiled it first, so the text decides.
    for file, line, text in reversed(_FRAME.findall(trace)):
        parts = Path(file).parts
        for start in range(1, len(parts)):
            here = root.joinpath(*parts[start:])
            if here.is_file() and (path := frames.locate(root, str(here))):
                lines = enumerate(linecache.getlines(str(here)), 1)
                if same := [at for at, it in lines if it.strip() == text.strip()]:
                    yield f"{path}:{min(same, key=lambda at: abs(at - int(line)))}"
                    break

"""Finds the line of the user's code that a launch comes from, through Inductor's line map.

A cached graph has the stacks of whichever checkout compiled it first. So a line is known by its
file, its text and how many equal lines precede it, and those are part of the cache's key.
"""

import bisect
import functools
import inspect
import linecache
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from torch import fx

from kernelopt.engine.core import codec
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import frames, scratch_copy

MAX_SOURCES = 8  # for a region; every layer of a model may share one

_FRAME = re.compile(r'File "(.+)", line (\d+), in [^#\n]+(?=\n {4}(.+))')
_NUMBERED_FRAME = re.compile(r'File "(.+)", line \d+, in .+ #(\d+)\n {4}(.+)')


@functools.cache  # a command's process asks as it watches graphs, and again as it answers requests
def keep_stack_traces() -> None:
    """Make each graph that is compiled from now on hold stacks that fit all its later users."""
    compat.keep_line_maps_of_partitions()
    compat.extend_graph_keys(functools.partial(_number_nodes, scratch_copy.find_checkout(Path())))


def _number_nodes(root: Path, nodes: Iterable[fx.Node]) -> str:
    """Number the repeated lines in the nodes' stacks, and return a key for their user's lines."""
    stacks = []
    for node in nodes:
        if node.stack_trace:
            node.stack_trace = _number_repeats(node.stack_trace)
        stacks.append(_read_frames(root, node.stack_trace or ""))
    return codec.digest(stacks)


@functools.cache
def _number_repeats(trace: str) -> str:
    """Add to each fresh frame the number of earlier lines of its file that have the same text."""

    def number(frame: re.Match[str]) -> str:
        file, line, text = frame.groups()
        return f"{frame[0]} #{bisect.bisect_left(_find_text(file, text.strip()), int(line))}"

    return _FRAME.sub(number, trace)


@functools.cache
def _find_text(file: str, text: str) -> list[int]:
    return [at for at, line in enumerate(linecache.getlines(file), 1) if line.strip() == text]


@functools.cache
def _find_in_checkout(root: Path, file: str) -> list[str]:
    """Return the checkout's files whose path ends that of `file`, the longest first."""
    parts = Path(file).parts
    tails = (root.joinpath(*parts[start:]) for start in range(1, len(parts)))
    return [path for here in tails if here.is_file() and (path := frames.locate(root, str(here)))]


@functools.cache  # nodes and regions share stacks
def _read_frames(root: Path, trace: str) -> list[tuple[str, str, int]]:
    """Return the path, text and repeat of a stack's lines in the checkout, innermost first."""
    found = []
    for file, repeat, text in reversed(_NUMBERED_FRAME.findall(_number_repeats(trace))):
        for path in _find_in_checkout(root, file):
            if int(repeat) < len(_find_text(str(root / path), text.strip())):
                found.append((path, text.strip(), int(repeat)))
                break
    return found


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
    found = (line for trace in traces for line in find_stack(root, trace)[:1])
    return tuple(dict.fromkeys(found))[:MAX_SOURCES]


@functools.cache
def find_stack(root: Path, trace: str) -> tuple[str, ...]:
    """Return a stack's lines in the checkout as FILE:LINE, innermost first."""
    return tuple(
        f"{path}:{_find_text(str(root / path), text)[repeat]}"
        for path, text, repeat in _read_frames(root, trace)
    )

"""Reads the machine's processes from /proc, and tells when a sandbox's exceed its limits.

An ordinary user cannot make a cgroup, and CUDA reserves terabytes of address space, which rules
out RLIMIT_AS. So the usage is sampled from outside.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SAMPLE_EVERY_S = 0.25
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Usage(NamedTuple):
    pid: int
    parent: int
    uid: int
    threads: int
    resident_bytes: int


def processes() -> Iterator[Usage]:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it ended meanwhile
            # As numbered in proc(5), less the three that end with the command's name.
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            parent, threads, pages = (int(fields[index]) for index in (1, 17, 21))
            yield Usage(int(folder.name), parent, folder.stat().st_uid, threads, pages * PAGE_BYTES)


def descendants(root: int) -> list[Usage]:
    """Return all processes below `root`, parents first."""
    children = defaultdict(list)
    for usage in processes():
        children[usage.parent].append(usage)
    found = children.pop(root, [])
    for usage in found:
        found.extend(children.pop(usage.pid, ()))
    return found


def find_excess(
    usages: list[Usage], max_processes: int, max_bytes: int, file_bytes: int
) -> str | None:
    """Return the message for a limit that is passed. `file_bytes` are those of files in memory."""
    room = max_bytes - file_bytes
    if sum(usage.threads for usage in usages) > max_processes:
        limit = f"{max_processes} processes and threads"
    # Resident sizes count shared pages many times. The exact ones are slow, so they come second.
    elif sum(u.resident_bytes for u in usages) > room and sum(map(_own_bytes, usages)) > room:
        limit = f"{max_bytes / 2**30:.3g} GiB of memory"
    else:
        return None
    return f"the sandbox's limit of {limit} was exceeded"


def _own_bytes(usage: Usage) -> int:
    with contextlib.suppress(OSError):  # it ended, or its memory cannot be inspected
        rollup = Path(f"/proc/{usage.pid}/smaps_rollup").read_text()
        if match := re.search(r"^Pss: +(\d+) kB", rollup, re.MULTILINE):
            return int(match[1]) * 1024
    return usage.resident_bytes

"""Limits on a sandbox's memory and processes.

An ordinary user cannot make a cgroup, and CUDA reserves terabytes of address space, which rules
out RLIMIT_AS. So the use is sampled from outside.
"""

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.types import Host

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_DEFAULT_SHARE_OF_MEMORY = 0.9


@dataclass(frozen=True)
class _Usage:
    pid: int
    threads: int
    resident_bytes: int


def memory_bytes(host: Host) -> int:
    if host.memory_gb is not None:
        return int(host.memory_gb * 2**30)
    return int(_DEFAULT_SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES)


def descendants(root: int) -> list[int]:
    return [usage.pid for usage in _usage_below(root)]


def exceeded(host: Host, root: int) -> str | None:
    """The limit that the processes under `root` have passed, if any."""
    usages = _usage_below(root)
    if sum(usage.threads for usage in usages) > host.processes:
        return f"{host.processes} processes and threads"
    room = memory_bytes(host) - (_temporary_bytes(usages[0].pid) if usages else 0)
    # Resident sizes count shared pages many times. The exact ones are slow, so they come second.
    if sum(u.resident_bytes for u in usages) > room and sum(map(_own_bytes, usages)) > room:
        return f"{memory_bytes(host) / 2**30:.3g} GiB of memory"
    return None


def _usage_below(root: int) -> list[_Usage]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it ended meanwhile
            # As numbered in proc(5), less the three that end with the command's name.
            fields = (stat / "stat").read_bytes().rpartition(b")")[2].split()
            usage = _Usage(int(stat.name), int(fields[17]), int(fields[21]) * _PAGE_BYTES)
            children[int(fields[1])].append(usage)
    found = children.pop(root, [])
    for usage in found:
        found.extend(children.pop(usage.pid, ()))
    return found


def _own_bytes(usage: _Usage) -> int:
    with contextlib.suppress(OSError):
        rollup = Path(f"/proc/{usage.pid}/smaps_rollup").read_text()
        if match := re.search(r"^Pss: +(\d+) kB", rollup, re.MULTILINE):
            return int(match[1]) * 1024
    return usage.resident_bytes


def _temporary_bytes(pid: int) -> int:
    """Files in the sandbox's /tmp, home and /dev/shm are held in memory."""
    total = 0
    for mount in ("/", "/dev"):
        with contextlib.suppress(OSError):
            folder = os.open(f"/proc/{pid}/root{mount}", os.O_PATH)
            try:
                # Until the sandbox is set up, this is still the host's own file system.
                if os.fstat(folder).st_dev != Path(mount).stat().st_dev:
                    space = os.fstatvfs(folder)
                    total += (space.f_blocks - space.f_bfree) * space.f_frsize
            finally:
                os.close(folder)
    return total

"""Limits on a sandbox's memory and processes.

An ordinary user cannot make a cgroup, and CUDA reserves terabytes of address space, which rules
out RLIMIT_AS. So the use is sampled from outside.
"""

import contextlib
import os
from pathlib import Path

from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.supervisor.tree import PAGE_BYTES, descendants, find_excess

_DEFAULT_SHARE_OF_MEMORY = 0.9


def memory_bytes(host: Host) -> int:
    if host.memory_gb is not None:
        return int(host.memory_gb * 2**30)
    return int(_DEFAULT_SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES)


def exceeded(host: Host, root: int) -> str | None:
    """Return the message for a limit that the processes under bubblewrap's `root` have passed."""
    usages = descendants(root)
    file_bytes = _temporary_bytes(usages[0].pid) if usages else 0
    return find_excess(usages, host.processes, memory_bytes(host), file_bytes)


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

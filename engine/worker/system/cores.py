"""Reserves CPU cores for the holder of a shared GPU's lock, since launch overhead is timed too."""

import json
import os
from pathlib import Path

from kernelopt.engine.core.logs import ignoring

RESERVED_CORES = 2
MIN_CORES = 8

# A command inherits only the cores that are not reserved, so it learns the others from its worker.
_LISTED = os.environ.setdefault("KERNELOPT_CORES", json.dumps(sorted(os.sched_getaffinity(0))))
_GIVEN = json.loads(_LISTED)


def move_threads(*, to_reserved: bool) -> None:
    """Move every thread, since one of autograd's threads launches the backward pass."""
    cores = _GIVEN
    if len(_GIVEN) >= MIN_CORES:
        cores = _GIVEN[-RESERVED_CORES:] if to_reserved else _GIVEN[:-RESERVED_CORES]
    for thread in Path("/proc/self/task").iterdir():
        with ignoring("moving a thread that has ended", ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)

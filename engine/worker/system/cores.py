"""On a shared GPU, whoever has the turn gets cores of its own: launch overhead is timed too."""

import contextlib
import os
from pathlib import Path

RESERVED_CORES = 2
MIN_CORES = 8

_GIVEN = sorted(os.sched_getaffinity(0))
_HAS_SPARE = len(_GIVEN) >= MIN_CORES


def use_reserved() -> None:
    _move_to(_GIVEN[-RESERVED_CORES:] if _HAS_SPARE else _GIVEN)


def use_shared() -> None:
    _move_to(_GIVEN[:-RESERVED_CORES] if _HAS_SPARE else _GIVEN)


def _move_to(cores: list[int]) -> None:
    """Every thread, since one of autograd's launches the backward pass."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)

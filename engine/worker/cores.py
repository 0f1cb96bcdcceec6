"""On a shared GPU, whoever has the turn gets cores of its own: launch overhead is timed too."""

import os

OWN_CORES = 2
FEWEST_CORES = 8

_GIVEN = sorted(os.sched_getaffinity(0))
_HAS_SPARE = len(_GIVEN) >= FEWEST_CORES


def use_own() -> None:
    os.sched_setaffinity(0, _GIVEN[-OWN_CORES:] if _HAS_SPARE else _GIVEN)


def use_common() -> None:
    os.sched_setaffinity(0, _GIVEN[:-OWN_CORES] if _HAS_SPARE else _GIVEN)

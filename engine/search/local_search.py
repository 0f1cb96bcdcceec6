"""Hill climbing, which every search over configs uses."""

from collections.abc import Callable, Iterator
from typing import TypeVar

Point = TypeVar("Point")


def hill_climb(
    best: Callable[[], tuple[Point, float] | None],
    rounds: int,
    min_gain: float = 1.0,
    is_promising: Callable[[], bool] = lambda: True,
) -> Iterator[Point]:
    """Yield the best point of each round, whose neighbours the caller then measures.

    `best` returns the best point so far with its time. The climb ends with the first round that
    does not divide that time by more than `min_gain`, or after which `is_promising` is false.
    """
    before = best()
    for _ in range(rounds):
        if before is None:
            return
        yield before[0]
        after = best()
        if after is None or not min_gain * after[1] < before[1] or not is_promising():
            return
        before = after

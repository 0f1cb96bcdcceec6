"""What earlier searches found, by kernel family and card. It only suggests: the gates decide.

Each repository has a folder of its own, apart from the compiler cache, which workers can write.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Kind
from kernelopt.engine.store.rundir import write_atomically

VERSION = 1

MOST_WINNERS = 4
MOST_LESSONS = 8
LONGEST_LESSON = 300
LARGEST_WINNER = 256 << 10
MOST_FAMILIES = 2000
MOST_BYTES = 64 << 20
LOCK_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Topic:
    kind: Kind
    family: str  # ignores sizes
    card: str | None  # None: the Triton interpreter

    KEY_FIELDS = "kind family card"


@dataclass(frozen=True)
class Remembered:
    """A candidate that once won."""

    case: str  # tells the sizes of one family apart; each case keeps its latest winner
    payload: Any  # plain JSON, which only the proposer of its kind reads
    proposer: str
    description: str
    speedup: float | None = None


@dataclass(frozen=True)
class Recollection:
    winners: tuple[Remembered, ...] = ()  # the latest first, like the lessons
    lessons: tuple[str, ...] = ()
    version: int = VERSION


class Memory:
    """A folder that is missing, damaged or read-only holds nothing, and fails no run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def recall(self, topic: Topic) -> Recollection:
        if self._folder is None:
            return Recollection()
        file = self._folder / _name(topic)
        try:
            known = codec.decode(Recollection, json.loads(file.read_bytes()))
        except (OSError, ValueError):
            return Recollection()
        with contextlib.suppress(OSError):
            os.utime(file)  # the families that go first are those unused for longest
        return known if known.version == VERSION else Recollection()

    def remember(self, topic: Topic, winner: Remembered) -> None:
        def add(known: Recollection) -> Recollection:
            others = [other for other in known.winners if other.case != winner.case]
            return replace(known, winners=(winner, *others)[:MOST_WINNERS])

        if len(json.dumps(codec.encode(winner))) <= LARGEST_WINNER:
            self._update(topic, add)

    def learn(self, topic: Topic, lessons: Iterable[str]) -> None:
        def add(known: Recollection) -> Recollection:
            distinct = dict.fromkeys([*new, *known.lessons])
            return replace(known, lessons=tuple(distinct)[:MOST_LESSONS])

        if new := [text for each in lessons if (text := " ".join(each.split())[:LONGEST_LESSON])]:
            self._update(topic, add)

    def _update(self, topic: Topic, change: Callable[[Recollection], Recollection]) -> None:
        if self._folder is None:
            return
        with contextlib.suppress(OSError):  # a lock's timeout is one too
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock", timeout=LOCK_TIMEOUT_S):
                content = json.dumps(codec.encode(change(self.recall(topic))))
                write_atomically(self._folder / _name(topic), content.encode())
                _forget_oldest(self._folder)


def _name(topic: Topic) -> str:
    """With the version in it, so that two releases on one machine spare each other's files."""
    return f"{codec.digest(topic)}.v{VERSION}.json"


def _forget_oldest(folder: Path) -> None:
    files = [(file.stat(), file) for file in folder.glob("*.json")]
    files.sort(key=lambda pair: -pair[0].st_mtime_ns)
    total = 0
    for index, (status, file) in enumerate(files):
        total += status.st_size
        if index >= MOST_FAMILIES or total > MOST_BYTES:
            file.unlink()

"""The tuning cache keeps what earlier searches found, by kernel family and GPU.

It only suggests candidates, and the gates judge them again. Each repository has a folder of its
own, apart from the compiler cache, which workers can write.
"""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Kind, Recipe
from kernelopt.engine.store.rundir import write_atomically

VERSION = 1

MAX_WINNERS = 4
MAX_LESSONS = 8
MAX_LESSON_LENGTH = 300
MAX_WINNER_BYTES = 256 << 10
MAX_FAMILIES = 2000
MAX_BYTES = 64 << 20
LOCK_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class CacheKey:
    kind: Kind
    family: str  # ignores sizes
    card: str | None  # the GPU's name, or None for the Triton interpreter

    KEY_FIELDS = "kind family card"


@dataclass(frozen=True)
class CachedWinner:
    case: str  # the site's id; each site of a family keeps its latest winner
    payload: Any  # plain JSON, which only a site of its kind reads
    proposer: str
    description: str
    speedup: float | None = None
    recipe: Recipe | None = None


@dataclass(frozen=True)
class CacheEntry:
    winners: tuple[CachedWinner, ...] = ()  # the latest first, like the lessons
    lessons: tuple[str, ...] = ()  # what the agents learned
    version: int = VERSION


class TuningCache:
    """A cache whose folder is missing, damaged or read-only holds nothing, and fails no run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(self, key: CacheKey) -> CacheEntry:
        entry = CacheEntry()
        with ignoring("reading the tuning cache", OSError, ValueError):
            if self._folder and (file := self._folder / _file_name(key)).exists():
                entry = codec.decode(CacheEntry, json.loads(file.read_bytes()))
                os.utime(file)  # the least recently used families are evicted first
        return entry if entry.version == VERSION else CacheEntry()

    def add_winner(self, key: CacheKey, winner: CachedWinner) -> None:
        def add(entry: CacheEntry) -> CacheEntry:
            others = [other for other in entry.winners if other.case != winner.case]
            return replace(entry, winners=(winner, *others)[:MAX_WINNERS])

        if len(json.dumps(codec.encode(winner))) <= MAX_WINNER_BYTES:
            self._update(key, add)

    def add_lessons(self, key: CacheKey, lessons: Iterable[str]) -> None:
        def add(entry: CacheEntry) -> CacheEntry:
            distinct = dict.fromkeys([*new, *entry.lessons])
            return replace(entry, lessons=tuple(distinct)[:MAX_LESSONS])

        if new := [text for it in lessons if (text := " ".join(it.split())[:MAX_LESSON_LENGTH])]:
            self._update(key, add)

    def _update(self, key: CacheKey, change: Callable[[CacheEntry], CacheEntry]) -> None:
        if self._folder is None:
            return
        with ignoring("writing the tuning cache", OSError):  # a lock's timeout is one too
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock", timeout=LOCK_TIMEOUT_S):
                content = json.dumps(codec.encode(change(self.get(key))))
                write_atomically(self._folder / _file_name(key), content.encode())
                _evict(self._folder)


def _file_name(key: CacheKey) -> str:
    # With the version in the name, two releases on one machine spare each other's files.
    return f"{codec.digest(key)}.v{VERSION}.json"


def _evict(folder: Path) -> None:
    files = [(file.stat(), file) for file in folder.glob("*.json")]
    files.sort(key=lambda pair: -pair[0].st_mtime_ns)
    total = 0
    for index, (status, file) in enumerate(files):
        total += status.st_size
        if index >= MAX_FAMILIES or total > MAX_BYTES:
            file.unlink()

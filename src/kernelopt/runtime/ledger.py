"""Counts which replacements ran, and notes why the others did not."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from . import targets
from .targets import Entry

log = logging.getLogger("kernelopt")


class Mismatch(RuntimeError):
    """A replacement does not fit. This is raised in strict mode only."""


def is_set(variable: str) -> bool:
    return os.environ.get(f"KERNELOPT_{variable}") == "1"


class Ledger:
    """A ledger holds a folder's entries, and what became of each in this process.

    `hits` counts each entry's launches, and `fallbacks` the calls that it had to leave
    to the compiler's kernels. `misses` counts mismatches by their reason.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hits: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.misses: Counter[str] = Counter()
        self._placed: set[int] = set()  # by id, since two GPUs' entries may be alike
        self._reasons: dict[int, str] = {}
        self._default_reason = "not reached: nothing was compiled since the import"
        self._unread: list[str] = []

    def select(self, section: str) -> list[Entry]:
        """Return a section's entries for this torch and triton, as a graph compiles."""
        self._default_reason = "not reached: no compiled graph has what it replaces"
        return [entry for entry in self._usable if entry["section"] == section]

    @cached_property
    def _entries(self) -> list[Entry]:
        if not (files := targets.find(self.folder)):
            self._unread.append("targets/*.json is missing: was it packaged?")
        entries = []
        for file in files:
            try:
                entries += targets.read(file)
            except (OSError, ValueError, LookupError, TypeError) as error:
                self._unread.append(f"cannot read {file.name}: {_describe(error)}")
        return entries

    @cached_property
    def _usable(self) -> list[Entry]:
        import torch
        import triton

        here = _versions({"torch": torch.__version__, "triton": triton.__version__})
        usable = []
        for entry in self._entries:
            if _versions(entry) == here:
                usable.append(entry)
            else:
                self.note(f"verified for {_versions(entry)}, not {here}", [entry])
        for problem in self._unread:
            self.miss(problem)
        if self._entries and not usable:
            self.miss(f"nothing was verified for {here}")
        return usable

    @contextmanager
    def containing_errors(self, entries: Sequence[Entry] = ()) -> Iterator[None]:
        """Turn any error into a miss, since the host process must go on compiling."""
        try:
            yield
        except Mismatch:
            raise
        except Exception as error:  # noqa: BLE001
            reason = f"stopped by {_describe(error)}"
            if not entries:
                self._default_reason = reason
            self.miss(reason, entries)

    def place(self, entry: Entry) -> None:
        """Record that the entry is now part of a compiled graph."""
        self.note("compiled in, but not called", [entry])
        self._placed.add(id(entry))

    def note(self, reason: str, entries: Sequence[Entry]) -> None:
        """Record why these entries do not run, for `status`."""
        for entry in entries:
            self._reasons[id(entry)] = reason

    def miss(self, reason: str, entries: Sequence[Entry] = ()) -> None:
        """Record a mismatch, and log it once. In strict mode, raise it."""
        self.note(reason, entries)
        if entries:
            reason = f"{entries[0]['name']} was {reason}"
        self.misses[reason] += 1
        if is_set("STRICT"):
            raise Mismatch(f"{self.folder}: {reason}")
        if self.misses[reason] == 1:
            message = "kernelopt: %s: %s; using the compiler's kernel"
            log.warning(message, self.folder, reason)

    def status(self) -> dict[str, Any]:
        """Say how often each replacement ran in this process, and if not, why not."""
        return {
            "folder": str(self.folder),
            "replacements": [self._status_of(entry) for entry in self._entries],
            "problems": [*self._unread],
        }

    def _status_of(self, entry: Entry) -> dict[str, Any]:
        name, is_placed = entry["name"], id(entry) in self._placed
        launches = self.hits[name] if is_placed else 0
        fallbacks = self.fallbacks[name] if is_placed else 0
        reason = self._reasons.get(id(entry), self._default_reason)
        if not is_placed and is_set("DISABLE"):
            reason = "turned off by KERNELOPT_DISABLE=1"
        return {
            "name": name,
            "target": entry["target"]["name"],
            "launches": launches,
            "fallbacks": fallbacks,
            "reason": reason if fallbacks or not launches else None,
        }

    def report(self) -> None:
        """Print the status to standard error, in one write, since ranks share it."""
        status = self.status()
        rows = status["replacements"]
        ran = sum(row["launches"] > 0 for row in rows)
        lines = [f"kernelopt: {self.folder}: {ran} of {len(rows)} replacements ran"]
        for row in rows:
            counts = [f"{key}={row[key]}" for key in ("launches", "fallbacks")]
            why = f": {row['reason']}" if row["reason"] else ""
            lines.append(f"  {row['name']} ({row['target']}) {' '.join(counts)}{why}")
        lines += [f"  {problem}" for problem in status["problems"]]
        sys.stderr.write("\n".join(lines) + "\n")


def _versions(of: dict[str, Any]) -> str:
    return f"torch {of['torch']} with triton {of['triton']}"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

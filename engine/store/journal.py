"""The append-only record of a run. A resumed run goes on from what is in it."""

import base64
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import GATES_VERSION, Accuracy, Environment, TargetResult, Verdict
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch, patch_sha256

log = logging.getLogger(__name__)

VERSION = 1

T = TypeVar("T")
TrialStage = Literal["screen", "gates"]


@dataclass(frozen=True)
class Trial:
    """A trial says what became of one candidate at one site, in the screen or in gate 2."""

    target: str
    region: str  # the site's id
    candidate: str
    stage: TrialStage
    proposer: str
    description: str
    verdict: Verdict | None = None  # None: it came through the screen
    time_ms: float | None = None
    binary: str = ""  # equal for candidates that compile to the same launches
    accuracy: tuple[Accuracy, ...] = ()
    machine: str = ""  # where it ran; a journal of format 1 may not say

    @property
    def passed(self) -> bool:
        return bool(self.verdict and self.verdict.passed)

    @property
    def ran_out_of_memory(self) -> bool:
        """This says nothing of the candidate, since other work may have held the memory."""
        return bool(self.verdict and self.verdict.rule == "memory")


@dataclass(frozen=True)
class Finished:
    """This records a target that needs no more work, and what it added to the run's patch."""

    result: TargetResult
    environment: Environment | None
    files: dict[str, str | None]  # base64
    on_top_of: str = patch_sha256({})  # the patch of the targets before it
    originals: str | None = None  # a hash of the user's own versions of `files`

    @staticmethod
    def of(
        result: TargetResult, environment: Environment | None, before: Checkout, after: Checkout
    ) -> "Finished":
        added = dict(after.patch.items() - before.patch.items())
        files = {p: None if c is None else base64.b64encode(c).decode() for p, c in added.items()}
        return Finished(
            result, environment, files, patch_sha256(before.patch), _hash(before, added)
        )

    def fits(self, checkout: Checkout) -> bool:
        """Tell whether its files were made on this checkout. Elsewhere they would undo work."""
        bases = patch_sha256(checkout.patch), _hash(checkout, self.files)
        return not self.files or (self.on_top_of, self.originals) == bases

    @property
    def patch(self) -> Patch:
        return {p: None if c is None else base64.b64decode(c) for p, c in self.files.items()}


def _hash(checkout: Checkout, paths: Iterable[str]) -> str:
    return patch_sha256({path: checkout.original.read(path) for path in paths})


@dataclass(frozen=True)
class Started:
    """This says what the records after it were measured on. Another such record voids them."""

    sources: str


@dataclass(frozen=True)
class Memo:
    """A memo is any other value that a resumed run needs, such as what the agents were told."""

    target: str
    key: str
    value: Any


Record = Trial | Finished | Started | Memo
KINDS: dict[str, type[Record]] = {k.__name__.lower(): k for k in (Trial, Finished, Started, Memo)}


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.memos: dict[tuple[str, str], Memo] = {}  # by target and key
        self._trials: list[Trial] = []
        self.finished: dict[str, Finished] = {}
        self.damaged_lines: list[int] = []  # skipped, so that their work is done again
        self._sources: str | None = None
        content = path.read_bytes() if path.exists() else b""
        # A kill or a full disk can leave half a line, which the next record overwrites.
        self._size = content.rfind(b"\n") + 1
        for number, line in enumerate(content[: self._size].splitlines(), 1):
            try:
                self._load(line)
            except (ValueError, KeyError, TypeError) as error:
                log.debug("line %d of %s is damaged: %r", number, path, error)
                self.damaged_lines.append(number)

    def begin(self, sources: str) -> None:
        if sources != self._sources:
            self.append(Started(sources))

    def trials_of(
        self, target: str, machine: str | None = None
    ) -> dict[tuple[str, str, TrialStage], Trial]:
        """Return a target's latest trials by site, candidate and stage, on one machine or any."""
        return {
            (it.region, it.candidate, it.stage): it
            for it in self._trials
            if it.target == target and (machine is None or it.machine in (machine, ""))
        }

    def note(self, target: str, key: str, value: object) -> None:
        self.append(Memo(target, key, codec.encode(value)))

    def recall(self, target: str, key: str, kind: type[T]) -> T | None:
        """Return the latest memo. One of None withdraws those before it."""
        memo = self.memos.get((target, key))
        return codec.decode(kind, memo.value) if memo and memo.value is not None else None

    def append(self, record: Record) -> None:
        # With its sources, a line still means the same if the `Started` before it is damaged.
        sources = record.sources if isinstance(record, Started) else self._sources
        body = {"version": VERSION, "gates": GATES_VERSION, "sources": sources}
        body[type(record).__name__.lower()] = codec.encode(record)
        line = json.dumps(body).encode() + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(line)
        self._apply(record)

    def _apply(self, record: Record) -> None:
        match record:
            case Trial():
                self._trials.append(record)
            case Finished():
                self.finished[record.result.name] = record
            case Memo():
                self.memos[record.target, record.key] = record
            case Started():
                self.memos = {}
                self._sources, self._trials, self.finished = record.sources, [], {}

    def _load(self, line: bytes) -> None:
        body = json.loads(line)
        if body["version"] != VERSION:
            found = f"{self.path} has format version {body['version']}"
            raise BadInput(
                f"{found}, and this kernelopt reads version {VERSION}: upgrade kernelopt"
            )
        if body.get("sources", self._sources) != self._sources:
            self._apply(Started(body["sources"]))
        for record in (codec.decode(KINDS[kind], body[kind]) for kind in KINDS if kind in body):
            if body.get("gates", 1) >= GATES_VERSION or not _rests_on_the_gates(record):
                self._apply(record)


def _rests_on_the_gates(record: Record) -> bool:
    """Tell whether newer gates void a record. A screening only ranks, so it always holds."""
    if isinstance(record, Finished):
        return record.result.outcome == "improved"
    return isinstance(record, Trial) and record.stage == "gates"

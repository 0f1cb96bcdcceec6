"""The append-only record of a run. A resumed run repeats nothing that is in it."""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kernelopt.engine import codec
from kernelopt.engine.errors import BadInput
from kernelopt.engine.rundir import Patch, patch_sha256
from kernelopt.engine.types import Accuracy, Environment, TargetResult, Verdict

VERSION = 1

Stage = Literal["screen", "gates"]


@dataclass(frozen=True)
class Trial:
    """What became of one candidate for one region: in the search, or as a finalist."""

    target: str
    region: str
    candidate: str
    stage: Stage
    proposer: str
    description: str
    verdict: Verdict | None = None  # None: it came through the screen
    time_ms: float | None = None
    binary: str = ""  # equal for candidates that compile to the same launches
    accuracy: tuple[Accuracy, ...] = ()


@dataclass(frozen=True)
class Finished:
    """A target that needs no more work, and what it added to the run's patch."""

    result: TargetResult
    environment: Environment | None
    files: dict[str, str | None]  # base64
    on_top_of: str = patch_sha256({})  # the patch of the targets before it

    @staticmethod
    def of(
        result: TargetResult, environment: Environment | None, before: Patch, after: Patch
    ) -> "Finished":
        added = dict(after.items() - before.items())
        files = {p: None if c is None else base64.b64encode(c).decode() for p, c in added.items()}
        return Finished(result, environment, files, patch_sha256(before))

    def fits(self, patch: Patch) -> bool:
        """Targets share a manifest, so files made on top of another patch would undo this one."""
        return not self.files or self.on_top_of == patch_sha256(patch)

    @property
    def patch(self) -> Patch:
        return {p: None if c is None else base64.b64decode(c) for p, c in self.files.items()}


@dataclass(frozen=True)
class Started:
    """What the records after this one were measured on. Another such record voids them."""

    sources: str


@dataclass(frozen=True)
class Memo:
    """Something that the agents were told, and must be told again in a resumed run."""

    target: str
    key: str
    value: Any


Record = Trial | Finished | Started | Memo
KINDS: dict[str, type[Record]] = {k.__name__.lower(): k for k in (Trial, Finished, Started, Memo)}


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.memos: dict[tuple[str, str], Memo] = {}  # by target and key
        self._trials: dict[tuple[str, str, str, Stage], Trial] = {}
        self.finished: dict[str, Finished] = {}
        self._sources: str | None = None
        content = path.read_bytes() if path.exists() else b""
        # A kill or a full disk can leave half a line, which the next record overwrites.
        self._size = content.rfind(b"\n") + 1
        for number, line in enumerate(content[: self._size].splitlines(), 1):
            self._apply(self._parse(line, number))

    def begin(self, sources: str) -> None:
        if sources != self._sources:
            self.append(Started(sources))

    def trial(self, target: str, region: str, candidate: str, stage: Stage) -> Trial | None:
        return self._trials.get((target, region, candidate, stage))

    def trials_of(self, target: str) -> dict[tuple[str, str, Stage], Trial]:
        return {key[1:]: trial for key, trial in self._trials.items() if key[0] == target}

    def append(self, record: Record) -> None:
        body = {"version": VERSION, type(record).__name__.lower(): codec.encode(record)}
        line = json.dumps(body).encode() + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(line)
        self._apply(record)

    def _apply(self, record: Record | None) -> None:
        match record:
            case Trial():
                self._trials[record.target, record.region, record.candidate, record.stage] = record
            case Finished():
                self.finished[record.result.name] = record
            case Memo():
                self.memos[record.target, record.key] = record
            case Started():
                self.memos = {}
                self._sources, self._trials, self.finished = record.sources, {}, {}

    def _parse(self, line: bytes, number: int) -> Record | None:
        try:
            body: dict[str, Any] = json.loads(line)
            if body["version"] != VERSION:
                raise ValueError(f"it has format version {body['version']}: upgrade kernelopt")
            records = (codec.decode(KINDS[kind], body[kind]) for kind in KINDS if kind in body)
            return next(records, None)
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"cannot read line {number} of {self.path}: {error}") from None

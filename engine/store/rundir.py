"""A run directory holds all that a run leaves behind. It can be moved to another machine."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import SCHEMA, Job, Result

T = TypeVar("T")

_COMPARISONS = "comparisons.json"

# The new content of each file by its path in the checkout. None removes the file.
Patch = Mapping[str, bytes | None]


def patch_sha256(patch: Patch) -> str:
    hashes = {
        path: None if content is None else hashlib.sha256(content).hexdigest()
        for path, content in patch.items()
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def check_patch_path(path: str) -> None:
    parts = [part.lower() for part in PurePosixPath(path).parts]
    if not parts or parts[0] in ("/", ".github") or ".." in parts or ".git" in parts:
        raise BadInput(f"a patch may not touch {path}")


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that readers see old or new content, even after a kill or a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.md"

    @property
    def diff(self) -> Path:
        return self.path / "patch.diff"

    @property
    def started(self) -> bool:
        return (self.path / "job.json").is_file()

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").is_file()

    @property
    def has_searched(self) -> bool:
        return self.journal.is_file() and self.journal.stat().st_size > 0

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Make this process the run's only writer. The lock ends with it, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.journal.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"another kernelopt is running in {self.path}"
                raise CouldNotRun(f"{problem}: wait for it to end, or stop it") from None
            yield

    def write_job(self, job: Job) -> None:
        self._write("job.json", job)

    def read_job(self) -> Job:
        return self._read("job.json", Job)

    def write_result(self, result: Result) -> None:
        """Write this last: its presence is what marks a run as finished."""
        self._write("result.json", result)

    def read_result(self) -> Result:
        return self._read("result.json", Result, gates_version=1)

    def write_comparisons(self, job: Job, by_target: dict[str, BaseComparison]) -> None:
        self._write(_COMPARISONS, _Comparisons(_identify_comparison(job), by_target))

    def read_comparisons(self, job: Job) -> dict[str, BaseComparison]:
        """Return what an earlier try of this job compared."""
        if (self.path / _COMPARISONS).exists():
            with ignoring("reading earlier comparisons", BadInput):
                stored = self._read(_COMPARISONS, _Comparisons)
                return stored.targets if stored.commits == _identify_comparison(job) else {}
        return {}

    def write_patch(self, patch: Patch) -> None:
        shutil.rmtree(self.path / "patch", ignore_errors=True)
        for path, content in patch.items():
            check_patch_path(path)
            if content is not None:
                write_atomically(self.path / "patch" / path, content)
        files = {path: "remove" if patch[path] is None else "write" for path in sorted(patch)}
        self._write("patch.json", _PatchIndex(files))

    def clear(self) -> None:
        """Remove all but the comparisons, so that running a job again draws no other verdict."""
        for entry in self.path.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != _COMPARISONS:
                entry.unlink()

    def remove_patch(self) -> None:
        """Take back what an earlier try of this run offered, so that nobody applies it."""
        shutil.rmtree(self.path / "patch", ignore_errors=True)
        for file in (self.diff, self.path / "patch.json"):
            file.unlink(missing_ok=True)

    def read_patch(self) -> Patch:
        """Return exactly the bytes that passed the gates, or raise `BadInput`."""
        expected = self.read_result().patch_sha256
        if expected is None:
            return {}
        patch: dict[str, bytes | None] = {}
        for path, action in self._read("patch.json", _PatchIndex).files.items():
            check_patch_path(path)
            try:
                patch[path] = None if action == "remove" else self._patch_file(path)
            except OSError as error:
                raise BadInput(f"cannot read patch/{path} in {self.path}: {error}") from error
        if patch_sha256(patch) != expected:
            raise BadInput(f"the patch in {self.path} was changed after it was verified")
        return patch

    def _patch_file(self, path: str) -> bytes:
        file = (self.path / "patch" / path).resolve()
        if not file.is_relative_to(self.path.resolve()):
            raise BadInput(f"patch/{path} is a link out of {self.path}")
        return file.read_bytes()

    def _write(self, name: str, value: object) -> None:
        text = json.dumps(codec.encode(value), indent=1) + "\n"
        write_atomically(self.path / name, text.encode())

    def _read(self, name: str, kind: type[T], **if_missing: Any) -> T:
        file = self.path / name
        try:
            data = codec.decode(dict[str, Any], json.loads(file.read_bytes()))
            if data.get("schema") != SCHEMA:
                raise BadInput(
                    f"{file} has format version {data.get('schema')}, and this kernelopt "
                    f"reads version {SCHEMA}: upgrade kernelopt"
                )
            return codec.decode(kind, if_missing | data)
        except (FileNotFoundError, NotADirectoryError):
            raise BadInput(f"{self.path} is not a finished run: it has no {name}") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"cannot read {file}: {error}") from error


def _identify_comparison(job: Job) -> str:
    return codec.digest([job.head_sha, job.base and (job.base.sha, job.base.max_slowdown)])


@dataclass(frozen=True)
class _Comparisons:
    commits: str
    targets: dict[str, BaseComparison]
    schema: int = SCHEMA


@dataclass(frozen=True)
class _PatchIndex:
    files: dict[str, str]
    schema: int = SCHEMA

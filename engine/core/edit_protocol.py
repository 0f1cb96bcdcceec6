"""The requests that a worker answers about hand-written kernels."""

from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core.measurements import Examination, Screening, Timings
from kernelopt.engine.core.protocol import ImportContext, Request
from kernelopt.engine.core.recording import Call, Launch, Recording
from kernelopt.engine.core.types import Kind


@dataclass(frozen=True)
class Record(Request[Recording]):
    root: str
    command: str


@dataclass(frozen=True)
class HasPackage(Request[bool]):
    name: str


@dataclass(frozen=True)
class PackageVersion(Request[str]):
    """Answers with "" if it is not installed."""

    name: str


@dataclass(frozen=True)
class Fingerprint(Request[dict[str, str]]):
    """Ask what the guards in `source`, a version of the file `path`, would compute."""

    root: str
    path: str
    home: ImportContext
    source: str
    functions: dict[str, Kind]  # launching functions and pinned kernels


@dataclass(frozen=True)
class Replay:
    """A recorded call, and two versions of its function's file. None is the one in `root`."""

    root: str
    call: Call
    kind: Kind
    baseline: str | None
    candidate: str | None


@dataclass(frozen=True)
class Reproduce(Request[str | None]):
    """Call the original. Answers with the way in which it departs from the recording, if any."""

    replay: Replay


@dataclass(frozen=True)
class ScreenEdit(Request[Screening]):
    replay: Replay


@dataclass(frozen=True)
class ListLaunches(Request[tuple[Launch, ...]]):
    """Those of the candidate."""

    replay: Replay


@dataclass(frozen=True)
class ExamineEdit(Request[Examination]):
    replay: Replay
    seed: int
    hard: bool  # the inputs of gate 2, or else those of gate 3


@dataclass(frozen=True)
class SanitizeEdit(Request[None]):
    """Call the candidate once, with no canaries, for compute-sanitizer to watch."""

    replay: Replay


@dataclass(frozen=True)
class TimeEdit(Request[Timings]):
    replay: Replay
    seed: int
    attempt: int = 0


@dataclass(frozen=True)
class AskAdapter(Request[dict[str, Any]]):
    """A proposer's question to the worker's adapter for its kind."""

    replay: Replay
    question: dict[str, Any]

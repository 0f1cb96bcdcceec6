"""Defines the requests that a worker answers about commands and hand-written kernels."""

from dataclasses import dataclass

from kernelopt.engine.core.measurements import Examination, Screening, Timings
from kernelopt.engine.core.protocol import ImportContext, Request
from kernelopt.engine.core.recording import Call, Launch, Recording, Rehearsal, Resizing
from kernelopt.engine.core.types import Kind, Target


@dataclass(frozen=True)
class Record(Request[Recording]):
    root: str
    command: str
    seconds: float  # after which it is stopped


@dataclass(frozen=True)
class Rehearse(Request[Rehearsal]):
    """Run the target's command in this checkout, with its replacements on."""

    root: str
    target: Target


@dataclass(frozen=True)
class HasPackage(Request[bool]):
    name: str


@dataclass(frozen=True)
class PackageVersion(Request[str]):
    """Return a package's version, or "" if it is not installed."""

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
    """A replay is a recorded call and two versions of its file. None is the version in `root`."""

    root: str
    call: Call
    kind: Kind
    baseline: str | None
    candidate: str | None
    resizing: Resizing | None = None  # None: at the recorded sizes


@dataclass(frozen=True)
class Reproduce(Request[str | None]):
    """Call the original, and return how it differs from the recording, if it does."""

    replay: Replay


@dataclass(frozen=True)
class GuessResizings(Request[tuple[Resizing, ...]]):
    replay: Replay


@dataclass(frozen=True)
class Tried:
    launches: tuple[Launch, ...] = ()  # none if the call does not work
    elements: int = 0  # of the largest storage that a kernel was given


@dataclass(frozen=True)
class TryResizing(Request[Tried]):
    """Call the original, to see whether it works at that size."""

    replay: Replay


@dataclass(frozen=True)
class ScreenEdit(Request[Screening]):
    replay: Replay


@dataclass(frozen=True)
class ListLaunches(Request[tuple[Launch, ...]]):
    """Call the candidate, and return its distinct launches."""

    replay: Replay


@dataclass(frozen=True)
class ExamineEdit(Request[Examination]):
    replay: Replay
    seed: int
    hard: bool  # the inputs of gate 2, or else those of gate 3


@dataclass(frozen=True)
class SanitizeEdit(Request[None]):
    """Call the candidate once, with no canaries, for compute-sanitizer or ncu to watch."""

    replay: Replay
    warms_up: bool = False  # a call comes before that one, and ncu does not see it


@dataclass(frozen=True)
class TimeEdit(Request[Timings]):
    replay: Replay
    seed: int
    attempt: int = 0
    blocks: int | None = None  # given for a short timing, with no roofline and no peak memory

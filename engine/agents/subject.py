"""What the agents work on. They see only text, so each kind of target needs one `Subject`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from kernelopt.engine.core.measurements import Binary, Resources
from kernelopt.engine.core.types import Kind, Verdict
from kernelopt.engine.store.journal import Trial

C = TypeVar("C")

NAME = "agents"
SCREEN_SHARE = 0.6  # of the time that is left; the rest is for gate 2


@dataclass(frozen=True)
class Task:
    kind: Kind  # also names the prompt that gives the form of its code
    family: str
    contract: str  # in words: arguments, shapes, what is read and written
    code: str  # the best so far, in the form in which the agents answer
    time_ms: float | None = None  # what a candidate has to beat; None without a GPU
    limit_ms: float | None = None
    bytes_moved: int | None = None


@dataclass(frozen=True)
class Launch:
    """One kernel of a candidate, as compiled."""

    kernel: str
    programs: int | None
    resources: Resources


def launches_of(binaries: Sequence[Binary], programs: Sequence[int | None]) -> list[Launch]:
    pairs = zip(binaries, programs, strict=True)
    return [Launch(each.kernel, count, each.resources) for each, count in pairs if each.resources]


class Subject(Protocol[C]):
    """A region or a kernel, and its evaluator. In place of a candidate, None is the task's own."""

    @property
    def id(self) -> str:
        """The same in a resumed run."""

    def task(self) -> Task: ...

    def build(self, code: str, description: str) -> C:
        """Reads the code without running it. Raises `Refusal`."""

    def screen(self, candidates: Sequence[C]) -> Sequence[Trial | None]:
        """Gate 1 and a time, in order. None for those that there was no time for."""

    def examine(self, candidate: C) -> Verdict:
        """Gate 2."""

    def launches(self, candidate: C | None) -> Sequence[Launch]: ...

    def counters(self, candidate: C | None) -> dict[str, dict[str, str]]:
        """Nsight Compute's, by launch and metric. Empty where they cannot be read."""


@dataclass(frozen=True)
class Draft:
    """Code that the Executor wrote."""

    code: str
    summary: str
    repairs: int = 0


@dataclass(frozen=True)
class Attempt:
    """What became of a draft, at the best of the settings that it offered."""

    code: str
    refusal: str | None = None
    time_ms: float | None = None
    is_verified: bool = False  # it beat all before it, and passed gate 2
    launches: tuple[Launch, ...] = ()


@dataclass(frozen=True)
class Brief:
    """All that a search starts from. With it, the agents can talk on a machine with no GPU."""

    id: str
    task: Task
    launches: tuple[Launch, ...]
    lessons: tuple[str, ...]
    tokens: int
    has_counters: bool
    pauses: bool  # each measurement may cost a pause, so a round makes do with one

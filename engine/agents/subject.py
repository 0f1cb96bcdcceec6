"""What the agents work on. They see only text, and know no backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from kernelopt.engine.core.measurements import Resources
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Kind, Verdict
from kernelopt.engine.processes import ncu
from kernelopt.engine.search.budget import AGENTS_SCREEN_SHARE
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.store.journal import Trial

T = TypeVar("T")

NAME = "agents"


@dataclass(frozen=True)
class Task:
    kind: Kind  # also names the prompt that gives the form of its code
    family: str
    contract: str  # in words: arguments, shapes, what is read and written
    code: str  # the best so far, in the form in which the agents answer
    time_ms: float | None = None  # what a candidate has to beat; None without a GPU
    limit_ms: float | None = None  # the roofline
    bytes_moved: int | None = None


@dataclass(frozen=True)
class Launch:
    """A launch is one kernel of a candidate, as it was compiled."""

    kernel: str
    programs: int | None
    resources: Resources


@dataclass(frozen=True)
class Found:
    """The agents found this code, which passed gates 1 and 2 and beat its task's time."""

    code: str
    description: str


class Subject(Protocol[T]):
    """A subject turns text into candidates, and measures them. None is the task's own code."""

    @property
    def id(self) -> str: ...

    def task(self) -> Task: ...

    def build(self, code: str, description: str) -> T:
        """Read the code without running it, or raise `Refusal`."""

    def screen(self, candidates: Sequence[T]) -> Sequence[Trial | None]:
        """Return each one's trial, in order, or None where there was no time for it."""

    def examine(self, candidate: T) -> Verdict:
        """Run gate 2."""

    def launches(self, candidate: T | None) -> Sequence[Launch]: ...

    def counters(self, candidate: T | None) -> dict[str, dict[str, str]]:
        """Return Nsight Compute's counters by launch and metric, where they can be read."""


class SiteSubject(ABC, Generic[S, C]):
    """A site as a `Subject`. A backend adds how its candidates are written and read as text."""

    def __init__(self, site: S, evaluator: Evaluator, winners: Sequence[Winner[S, C]]) -> None:
        self.id, self._site, self._evaluator = site.id, site, evaluator
        self._context = evaluator.context
        self._start = next((winner for winner in winners if winner.site == site), None)

    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def build(self, code: str, description: str) -> C: ...

    @abstractmethod
    def list_launches(self, candidate: C) -> list[tuple[KernelJob, int | None]]:
        """Return the candidate's kernels, each with its number of programs if that is known."""

    def screen(self, candidates: Sequence[C]) -> list[Trial | None]:
        clock = self._context.clock
        kept_s = (1 - AGENTS_SCREEN_SHARE) * clock.left_s
        screened = self._evaluator.screen(self._site, candidates, lambda: clock.left_s - kept_s)
        trials = {candidate.id: trial for candidate, trial in screened}
        return [trials.get(candidate.id) for candidate in candidates]

    def examine(self, candidate: C) -> Verdict:
        verdict = self._evaluator.examine(self._site, candidate).verdict
        assert verdict
        return verdict

    def launches(self, candidate: C | None) -> list[Launch]:
        launches = self.list_launches(candidate or self.start)
        jobs = [replace(job, wants_resources=True) for job, _ in launches]
        built = self._context.pool.compile(jobs, self._context.environment)
        pairs = zip(built, launches, strict=True)
        return [Launch(it.kernel, count, it.resources) for it, (_, count) in pairs if it.resources]

    def counters(self, candidate: C | None) -> dict[str, dict[str, str]]:
        candidate = candidate or self.start
        kernels = [job.step.kernel for job, _ in self.list_launches(candidate)]
        request = self._site.bare_request(candidate)
        return ncu.read_counters(self._context.workspace, request, kernels)

    def prove(self, found: Found) -> Winner[S, C] | None:
        winner = self._evaluator.prove(self._site, self.build(found.code, found.description))
        gains = winner and winner.baseline_ms >= self._site.min_speedup * winner.time_ms
        return winner if gains else None

    @property
    def start(self) -> C:
        """Return the candidate that the agents start from."""
        return self._start.candidate if self._start else self._site.baseline


@dataclass(frozen=True)
class Draft:
    """A draft is code that the Executor wrote."""

    code: str
    summary: str
    repairs: int = 0


@dataclass(frozen=True)
class Attempt:
    """An attempt says what became of a draft, at the best of the settings that it offered."""

    code: str
    refusal: str | None = None
    time_ms: float | None = None
    is_verified: bool = False  # it beat all before it, and passed gate 2
    launches: tuple[Launch, ...] = ()
    had_time: bool = True


@dataclass(frozen=True)
class Brief:
    """A brief holds all that the agents start from, so they can go on without a GPU."""

    id: str
    task: Task
    launches: tuple[Launch, ...]
    lessons: tuple[str, ...]
    tokens: int
    has_counters: bool
    pauses: bool  # each measurement may cost a pause, so a round makes do with one

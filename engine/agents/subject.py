"""What the agents work on. They see only text, and know no backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal

from kernelopt.engine.core.measurements import Resources
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Kind, Verdict
from kernelopt.engine.processes import ncu
from kernelopt.engine.search.budget import AGENTS_SCREEN_SHARE
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.store.journal import Trial

NAME = "agents"
Counters = dict[str, dict[str, str]]  # by launch, and then by metric
Topic = Literal["library", "tma"]  # each names a prompt that only some tasks need


@dataclass(frozen=True)
class Task:
    kind: Kind | Literal["form"]  # also names the prompt that gives the form of its code
    family: str
    contract: str  # in words: arguments, shapes, what is read and written
    code: str  # the best so far, in the form in which the agents answer
    time_ms: float | None = None  # what a candidate has to beat; None without a GPU
    limit_ms: float | None = None  # the roofline
    bytes_moved: int | None = None
    flops: int | None = None  # where arithmetic may set the roofline
    helpers: str = ""  # code that a draft may call without repeating it
    topics: tuple[Topic, ...] = ()
    counts_host: bool = False  # all its times include the host's, so they give no rate

    @property
    def pages(self) -> tuple[str, ...]:
        """Return the names of the prompts for those who plan or write its code."""
        return (f"kind-{self.kind}", *(f"topic-{topic}" for topic in self.topics))


@dataclass(frozen=True)
class Launch:
    """A launch is one kernel of a candidate, as it was compiled."""

    kernel: str
    programs: int | None
    resources: Resources


@dataclass(frozen=True)
class Draft:
    """A draft is code that the Executor wrote. Its fields are those of the Executor's reply."""

    code: str
    summary: str


class SiteSubject(ABC, Generic[S, C]):
    """A subject turns text into a site's candidates, and measures them for the agents.

    A backend adds how its candidates are written and read. None stands for the task's own code.
    """

    relatives: Sequence["Subject"] = ()  # the same work at other sizes

    def __init__(self, site: S, evaluator: Evaluator, winners: Sequence[Winner[S, C]]) -> None:
        self.id, self._site, self._evaluator = site.id, site, evaluator
        self._context = evaluator.context
        self._start = next((winner for winner in winners if winner.site == site), None)

    @property
    @abstractmethod
    def start_ms(self) -> float | None:
        """Return the time that a draft has to beat, or None without a GPU."""

    @abstractmethod
    def task(self) -> Task: ...

    @abstractmethod
    def build(self, code: str, description: str) -> C:
        """Read the code without running it, or raise `Refusal`."""

    @abstractmethod
    def list_launches(self, candidate: C) -> list[tuple[KernelJob, int | None]]:
        """Return the candidate's kernels, each with its number of programs if that is known."""

    def may_serve_relatives(self, code: str) -> bool:
        """Tell whether the code was written for more than this subject's own sizes."""
        return False

    def screen(self, candidates: Sequence[C]) -> list[Trial | None]:
        """Return each one's trial, in order, or None where there was no time for it."""
        clock = self._context.clock
        kept_s = (1 - AGENTS_SCREEN_SHARE) * clock.left_s
        screened = self._evaluator.screen(self._site, candidates, lambda: clock.left_s - kept_s)
        trials = {candidate.id: trial for candidate, trial in screened}
        return [trials.get(candidate.id) for candidate in candidates]

    def examine(self, candidate: C) -> Verdict:
        """Run gate 2."""
        verdict = self._evaluator.examine(self._site, candidate).verdict
        assert verdict
        return verdict

    def launches(self, candidate: C | None) -> list[Launch]:
        launches = self.list_launches(candidate or self.start)
        jobs = [replace(job, wants_resources=True) for job, _ in launches]
        built = self._context.pool.compile(jobs, self._context.environment)
        pairs = zip(built, launches, strict=True)
        return [Launch(it.kernel, count, it.resources) for it, (_, count) in pairs if it.resources]

    def counters(self, candidate: C | None) -> Counters:
        """Return Nsight Compute's counters, where they can be read."""
        candidate = candidate or self.start
        kernels = [job.step.kernel for job, _ in self.list_launches(candidate)]
        request = self._site.profile_request(candidate)
        return ncu.read_counters(self._context.workspace, request, kernels) if kernels else {}

    def prove(self, draft: Draft) -> Winner[S, C] | None:
        winner = self._evaluator.prove(self._site, self.build(draft.code, draft.summary))
        gains = winner and winner.baseline_ms >= self._site.min_speedup * winner.time_ms
        return winner if gains else None

    @property
    def start(self) -> C:
        """Return the candidate that the agents start from."""
        return self._start.candidate if self._start else self._site.baseline


Subject = SiteSubject[Any, Any]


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

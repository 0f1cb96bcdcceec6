"""A site is a place where one piece of GPU work can be replaced by a candidate."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from kernelopt.engine.core.measurements import Binary, Examination, Screening
from kernelopt.engine.core.protocol import KernelJob, Request
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.store.journal import Trial, TrialStage
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey

MIN_SPEEDUP = 1.02  # a smaller gain in a search timing is as likely luck


class AnyCandidate(Protocol):
    """The search needs only this much of a candidate, such as a launch plan or an edit."""

    @property
    def id(self) -> str: ...

    @property
    def recipe(self) -> Recipe: ...

    @property
    def description(self) -> str: ...


C = TypeVar("C", bound=AnyCandidate)


class Site(ABC, Generic[C]):
    """A site is a region of a compiled model, or one recorded launch of a hand-written kernel.

    It says what gates 1 and 2 must check and which requests measure a candidate. The evaluator
    sends those requests. A check fails by raising `Refusal`.
    """

    id: str  # the same in a resumed run
    kernels: tuple[str, ...]
    calls: Set[object]  # sites that have a call in common overlap, and only one can be replaced
    baseline: C  # the code as it stands
    twins: Sequence[str] = ()  # the ids of the sites that stand for the very same code

    # These come from the model's profile. Times are of one occurrence, and None if unknown. Like
    # those of the site's trials, they include `estimate_launch_ms`.
    time_ms: float | None = None
    roofline_ms: float | None = None
    whole_ms: float = 0.0  # the model's whole call
    weight: float = 1.0  # how many times a saving here shows in that call

    min_speedup: float = MIN_SPEEDUP
    is_generated: bool = False  # the compiler wrote it, so gate 2 expects one rounding
    is_coarse: bool = False  # even its fp32 results come from TF32 or 16-bit values
    has_few_candidates: bool = False  # then all are tried, and the best is proven at once
    fuses_with_neighbors: bool = False  # in the model, so what wins alone may lose there
    has_own_kernels: bool = True  # or else compute-sanitizer has nothing to watch
    drops_stragglers: bool = True  # its kernels are alike, so one that compiles slowly is spilling
    compile_timeout_s: float = 0.0  # added to a request's, where that compiles the candidate

    @property
    def name(self) -> str:
        return " + ".join(self.kernels)

    @property
    def max_saving_ms(self) -> float:
        """Return what the whole call would save if this site ran at its roofline."""
        return ((self.time_ms or 0.0) - (self.roofline_ms or 0.0)) * self.weight

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    @abstractmethod
    def cache_key(self) -> CacheKey: ...

    @abstractmethod
    def check(self, candidate: C) -> None:
        """Run gate 1 on a candidate's source, before anything imports it."""

    @abstractmethod
    def compile_jobs(self, candidate: C) -> Sequence[KernelJob]: ...

    @abstractmethod
    def check_binaries(
        self, candidate: C, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        """Run gate 1 on what `compile_jobs` compiled to."""

    @abstractmethod
    def screen_request(self, candidate: C, best_ms: float | None) -> Request[Screening]: ...

    @abstractmethod
    def examine_request(self, candidate: C, seed: int) -> Request[Examination]: ...

    @abstractmethod
    def bare_request(self, candidate: C) -> Request[None]:
        """Return a request that only launches the candidate, for compute-sanitizer."""

    def profile_request(self, candidate: C) -> Request[None]:
        """Return a request in which ncu sees each of the candidate's launches once."""
        return self.bare_request(candidate)

    @abstractmethod
    def encode(self, candidate: C) -> Any:
        """Return the candidate's payload in the tuning cache."""

    @abstractmethod
    def decode(self, cached: CachedWinner) -> C:
        """Return the candidate that was cached, or raise `DecodeError`."""

    def estimate_launch_ms(self, candidate: C) -> float:
        """Return what the host's work for a candidate adds to its time, which is the GPU's."""
        return 0.0

    def needs_sanitizer(self, candidate: C) -> bool:
        """Tell whether the candidate launches any kernel that compute-sanitizer should watch."""
        return self.has_own_kernels

    def reference_jobs(self) -> Sequence[KernelJob]:
        """Return the kernels that gate 2 will compile for its float64 reference, if known."""
        return ()

    def find_obstacle(self) -> str | None:
        """Return why the site cannot be tuned, where it takes a worker to find that out."""
        return None

    def trial_key(self, candidate: C, stage: TrialStage) -> str:
        """Return the key under which the journal keeps a candidate's trial."""
        return candidate.id

    def binary_key(self, candidate: C, built: Sequence[Binary]) -> str:
        """Return a key that candidates share if they make the same launches, or "" for none."""
        return ""

    def group_of(self, candidate: C) -> object:
        """Return what a candidate shares with those that gate 2 would refuse along with it."""
        return candidate.id

    def smaller(self, candidate: C) -> Sequence[Self]:
        """Return this site at each smaller size that the candidate may serve, largest first."""
        return ()

    def weight_with(self, smaller: Sequence[Self]) -> float:
        """Return the site's weight if only these of its smaller sizes are replaced."""
        return self.weight

    def estimate_saving_ms(self, other: Self, ranking: Sequence[tuple[C, float]]) -> float | None:
        """Return the most that this site can save, if the ranking of another one tells that."""
        return None


S = TypeVar("S", bound=Site[Any])


@dataclass(frozen=True)
class Winner(Generic[S, C]):
    """A winner is a candidate that has passed gates 1 and 2 at its site."""

    site: S
    candidate: C
    examined: Trial  # of gate 2
    baseline_ms: float = 0.0  # both times stay 0 without a GPU
    time_ms: float = 0.0
    below: tuple[S, ...] = ()  # the smaller sizes at which it passed too

    @property
    def saving_ms(self) -> float:
        return (self.baseline_ms - self.time_ms) * self.site.weight_with(self.below)


def choose_disjoint(savings: Mapping[S, float]) -> list[S]:
    """Choose sites that do not overlap, by whichever of two greedy orders saves more."""

    def greedy(order: list[S]) -> list[S]:
        chosen: list[S] = []
        taken: set[object] = set()
        for site in order:
            if taken.isdisjoint(site.calls):
                chosen.append(site)
                taken.update(site.calls)
        return chosen

    by_total = sorted(savings, key=lambda site: -savings[site])
    by_launch = sorted(savings, key=lambda site: -savings[site] / len(site.kernels))
    return max(greedy(by_total), greedy(by_launch), key=lambda it: sum(savings[s] for s in it))

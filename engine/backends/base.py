"""What the pipeline needs from a backend."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic

from kernelopt.engine.agents.subject import SiteSubject
from kernelopt.engine.core.types import (
    Environment,
    Outcome,
    Replacement,
    Settings,
    StopCause,
    Target,
    TargetResult,
)
from kernelopt.engine.processes.pool import WorkerPool
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.scheduler import Coverage
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.search.staged import Staged
from kernelopt.engine.search.tuner import Proposer
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal, Trial


class Stop(Exception):
    """A stop ends a target's work before the gates, with a cause and a sentence for the user."""

    def __init__(self, outcome: Outcome, cause: StopCause, reason: str) -> None:
        super().__init__(reason)
        self.outcome, self.cause = outcome, cause


@dataclass
class Backend(ABC, Generic[S, C]):
    """A backend serves one target: it finds its sites, and stages winners for the gates."""

    workspace: Workspace
    settings: Settings
    journal: Journal
    target: Target
    checkout: Checkout

    rewrites_graph: ClassVar[bool] = False  # then it is the first of a model's two stages

    def __post_init__(self) -> None:
        self.workers = contextlib.ExitStack()  # those that end with this target
        self.environment: Environment | None = None  # known once the target has run
        self.sites: dict[str, S] = {}  # by id, including those that are not worth tuning
        self.coverage = Coverage()
        self.baseline = self.checkout  # what the gates compare with, whatever is built on it
        self.wanted_speedup = self.settings.min_speedup  # from the winners of this search alone

    @property
    def is_rehearsed(self) -> bool:
        """Tell whether a patch for a model is also proven by running the target's command."""
        return bool(self.target.commands) and not self.target.compile_hint

    def open_search(self, pool: WorkerPool, environment: Environment) -> None:
        shared = (self.workspace, self.settings, self.journal, self.target)
        self.environment = environment
        self.evaluator = Evaluator(SearchContext(*shared, pool, environment))

    @abstractmethod
    def capture(self) -> Sequence[S]:
        """Run the target, call `open_search`, and return the sites to tune or raise `Stop`."""

    @abstractmethod
    def proposers(self, site: S) -> Sequence[Proposer[S, C]]: ...

    @abstractmethod
    def choose_for_agents(self, winners: Sequence[Winner[S, C]]) -> Sequence[S]:
        """Return the sites that are worth the agents' tokens, the most promising first."""

    @abstractmethod
    def subject(self, site: S, winners: Sequence[Winner[S, C]]) -> SiteSubject[S, C]: ...

    @abstractmethod
    def estimate_confirm_s(self) -> float:
        """Return how much time to hold back for gates 3 and 4."""

    @abstractmethod
    def stage(self, winners: Sequence[Winner[S, C]]) -> Staged: ...

    @abstractmethod
    def add_details(self, result: TargetResult, screened: Sequence[Trial]) -> TargetResult:
        """Return the result with what is known of the target's inputs and sites."""

    @abstractmethod
    def describe(self, winner: Winner[S, C]) -> Replacement: ...

    def count_sites_in_step(self) -> int:
        """Return how many sites may be tuned at once, so that their candidates compile together."""
        return 1

    def count_later_confirms(self, winners: Sequence[Winner[S, C]]) -> float:
        """Return the time that a bisection must leave to a later stage, in confirmations."""
        return 0.0

    def name_winners(self, winners: Sequence[Winner[S, C]]) -> str:
        return pluralize(len(winners), "replacement")

    def list_for_rehearsal(self, winners: Sequence[Winner[S, C]]) -> Sequence[str]:
        """Return the entries that must launch when the target's command runs with the patch."""
        return ()

    def select(self, winners: Sequence[Winner[S, C]]) -> Sequence[Winner[S, C]]:
        """Return the winners that improve on what is in place, or raise `Stop`."""
        return winners

    def expected_speedup(self, winners: Sequence[Winner[S, C]]) -> float | None:
        """Return what the search's timings promise for the whole call, if that can be told."""
        return None

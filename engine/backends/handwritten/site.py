"""One recorded launch of a hand-written kernel as a site, whose candidates are edits."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from kernelopt.engine.agents.subject import SiteSubject
from kernelopt.engine.backends.handwritten.edits.domains import Domain
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamper
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.core import codec, edit_protocol
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Case, Edit, Launch, RowRange
from kernelopt.engine.core.types import Environment
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.site import MIN_SPEEDUP, Site, Winner
from kernelopt.engine.search.tuner import Tuner
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import TrialStage


class CaseSite(Site[Edit]):
    """What is measured at this site is always the user's file, with the edit written into it."""

    baseline = Edit("author", "the code as it stands")

    def __init__(
        self,
        case: Case,
        context: SearchContext,
        checkout: Checkout,
        retired: Sequence[Finding] = (),  # the stale edits that this run took out
    ) -> None:
        self.case, self.context, self.retired, self._checkout = case, context, retired, checkout
        self.source = (checkout.read(case.call.path) or b"").decode()
        self.id, self.kernels, self.calls = case.id, (case.launch.kernel,), {case.id}
        self.min_speedup = max(MIN_SPEEDUP, context.settings.min_speedup)
        self._rendered = {self.baseline.id: self.source}
        self._stamped = dict(self._rendered)

    @staticmethod
    @abstractmethod
    def render(source: str, edits: Mapping[Case, Edit], environment: Environment) -> str:
        """Return the file with each edit applied to its own case alone, and its guards shut."""

    @abstractmethod
    def took_effect(self, edit: Edit, launches: Sequence[Launch]) -> bool:
        """Tell whether a call that made these launches used the edit."""

    @staticmethod
    @abstractmethod
    def read_domain(launch: Launch) -> Domain:
        """Return what a guard for that launch alone admits."""

    @abstractmethod
    def widen(self, edit: Edit, rows: RowRange) -> Edit | None:
        """Return the edit with that range, or None if no guard can be written for it."""

    def describe_code(self, launches: Sequence[Launch]) -> object:
        """Return what decides the code of this site's kernel in a call, sizes apart."""
        return None

    def read_facts(self, launches: Sequence[Launch]) -> Mapping[str, str] | None:
        """Return the facts of this site's launch in another call, if that makes it just once."""
        own = self.case.launch
        found = [self.read_domain(it) for it in launches if it.place == own.place]
        is_one = len(found) == 1 and found[0].overlap == self.domain.overlap
        return found[0].facts if is_one else None

    @property
    def domain(self) -> Domain:
        return self.read_domain(self.case.launch)

    @property
    def name(self) -> str:
        return f"{self.case.launch.kernel} in {self.case}"

    @property
    def notes(self) -> list[str]:
        """Return what the report should say about this site, whatever its result."""
        return []

    def find_obstacle(self) -> str | None:
        try:
            departure = self.context.pool.runner.ask(
                edit_protocol.Reproduce(self.replay(self.baseline))
            )
        except WorkerFailed as failure:
            if failure.kind != "input":
                raise
            departure = str(failure)
        return departure and f"{self.case.call.function} cannot be replayed: {departure}"

    def screen_request(self, candidate: Edit, best_ms: float | None) -> edit_protocol.ScreenEdit:
        return edit_protocol.ScreenEdit(self.replay(candidate))

    def examine_request(self, candidate: Edit, seed: int) -> edit_protocol.ExamineEdit:
        return edit_protocol.ExamineEdit(self.replay(candidate), seed, True)

    def bare_request(self, candidate: Edit) -> edit_protocol.SanitizeEdit:
        return edit_protocol.SanitizeEdit(self.replay(candidate))

    def profile_request(self, candidate: Edit) -> edit_protocol.SanitizeEdit:
        # An autotuner's first call makes thousands of launches, and ncu would replay each.
        return edit_protocol.SanitizeEdit(self.replay(candidate), warms_up=True)

    def trial_key(self, candidate: Edit, stage: TrialStage) -> str:
        # A trial holds only for its text, and a verdict only for the fingerprint in its guard.
        text = self._stamped.get(candidate.id, self.source) if stage == "gates" else self.source
        return codec.digest([text, self.context.environment.gpu, candidate.id])

    def rendered(self, edit: Edit) -> str:
        """Return the user's file with this edit alone, which is enough to compile it."""
        if edit.id not in self._rendered:
            text = self.render(self.source, {self.case: edit}, self.context.environment)
            self._rendered[edit.id] = text
        return self._rendered[edit.id]

    def stamp(self, rendered: str, checkout: Checkout) -> str:
        """Return a rendered file with the fingerprints that open its guards. It needs a worker."""
        call = self.case.call
        stamper = Stamper(self.context.pool.runner, checkout, call.path, call.home)
        return stamper.stamp(self.source, rendered)

    def replay(self, edit: Edit) -> edit_protocol.Replay:
        if edit.id not in self._stamped:
            self._stamped[edit.id] = self.stamp(self.rendered(edit), self._checkout.original)
        root, case = str(self.context.workspace.root), self.case
        return edit_protocol.Replay(
            root, case.call, case.launch.kind, self.source, self._stamped[edit.id]
        )


class CaseSubject(SiteSubject[CaseSite, Edit]):
    """A case as the agents see it. Each language adds how its edits are written as text."""

    def list_launches(self, candidate: Edit) -> list[tuple[KernelJob, int | None]]:
        # A rewrite's second job is the same kernel with the rewrite switched off.
        jobs = self._site.compile_jobs(candidate)[: 1 if candidate.rewrite else None]
        return [(job, None) for job in jobs]

    @property
    def start_ms(self) -> float | None:
        return (self._start and self._start.time_ms) or self._evaluator.baseline_ms(self._site)


CaseTuner = Tuner[CaseSite, Edit]
CaseWinner = Winner[CaseSite, Edit]

"""A match in a model's graph as a site, whose candidates are its rule's forms."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import Form, Launch, Match
from kernelopt.engine.core.measurements import Binary, Capture
from kernelopt.engine.core.protocol import ExamineMatch, KernelJob, SanitizeForm, ScreenMatch
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search import roofline
from kernelopt.engine.search.site import Site, Winner
from kernelopt.engine.search.tuner import Tuner
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey

COMPILE_TIMEOUT_S = 120.0
FAR_AHEAD = 4.0  # times as fast as both the compiled code and a rival's uncompiled forms


class _AsWritten(Form):
    @property
    def recipe(self) -> Recipe:
        return Recipe("compiler")


def _code_of(match: Match) -> object:
    return match.places, match.nodes, match.sizes


def _is_far_ahead(rival: Match, match: Match) -> bool:
    if not (rival.best_form_ms and rival.time_ms and match.best_form_ms):
        return False
    return FAR_AHEAD * rival.best_form_ms < min(rival.time_ms, match.best_form_ms)


class MatchSite(Site[Form]):
    """Inductor compiles a form when it first runs. Only its own Triton kernels are built before."""

    is_coarse = True  # a matmul in it may be; this widens only the screen, which is no gate
    has_few_candidates = fuses_with_neighbors = True
    drops_stragglers = False  # a form may launch a tiny kernel and a large one
    compile_timeout_s = COMPILE_TIMEOUT_S

    def __init__(self, match: Match, capture: Capture) -> None:
        self.match, self.capture = match, capture
        self.id, self.kernels, self.calls = match.id, (match.rule,), frozenset(match.places)
        self.baseline = _AsWritten(match.rule, "", "the code as it is written")
        self.time_ms, self.whole_ms = match.time_ms, roofline.whole_ms(capture)
        self.weight = self._weigh(match.smaller)
        self.has_own_kernels = bool(match.launches)
        cases = (case for other in capture.matches for case in other.cases)
        twins = [case for case in cases if _code_of(case) == _code_of(match)]
        self.twins = [twin.id for twin in twins]
        self._is_outclassed = any(_is_far_ahead(twin, match) for twin in twins)

    @property
    def name(self) -> str:
        return f"{self.match.rule} at {self.match.sources[0]}"

    @property
    def max_saving_ms(self) -> float:
        """Overestimate, so that a match is tried even after a rival has saved most of its time.

        One that is outclassed is tried only if its rival fails.
        """
        return (1 / FAR_AHEAD if self._is_outclassed else 2) * super().max_saving_ms

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey("model", self.match.guard, self.capture.environment.gpu)

    def check(self, candidate: Form) -> None:
        if candidate not in self.match.forms:
            raise Refusal("contract", f"{self.match.rule} has no form {candidate.name} here")
        for dtype in candidate.narrowings:
            raise Refusal("precision", f"it rounds to {dtype} a value that the original does not")
        static.check_form(self._launches_of(candidate))

    def _launches_of(self, candidate: Form) -> tuple[Launch, ...]:
        return self.match.launches.get(candidate.name, ())

    def needs_sanitizer(self, candidate: Form) -> bool:
        return bool(self._launches_of(candidate))

    def compile_jobs(self, candidate: Form) -> Sequence[KernelJob]:
        launches = self._launches_of(candidate)
        return [KernelJob(it.step, it.source, as_launched=True) for it in launches]

    def check_binaries(
        self, candidate: Form, built: Sequence[Binary], baseline: Sequence[Binary]
    ) -> None:
        static.check_form_binaries(self._launches_of(candidate), built, self.match.float_types)

    def screen_request(self, candidate: Form, best_ms: float | None) -> ScreenMatch:
        return ScreenMatch(self.id, candidate.name or None)

    def examine_request(self, candidate: Form, seed: int) -> ExamineMatch:
        return ExamineMatch(self.id, candidate.name, seed)

    def bare_request(self, candidate: Form) -> SanitizeForm:
        return SanitizeForm(self._launches_of(candidate))

    def encode(self, candidate: Form) -> Any:
        return codec.encode(candidate)

    def decode(self, cached: CachedWinner) -> Form:
        return codec.decode(Form, cached.payload)

    def smaller(self, candidate: Form) -> list[Self]:
        return [type(self)(match, self.capture) for match in self.match.smaller]

    def weight_with(self, smaller: Sequence[Self]) -> float:
        return self._weigh([site.match for site in smaller])

    def _weigh(self, smaller: Sequence[Match]) -> float:
        others_ms = sum((match.time_ms or 0.0) * match.count for match in smaller)
        return self.match.count + others_ms / (self.match.time_ms or 1.0)


MatchWinner = Winner[MatchSite, Form]


def propose_forms(tuner: Tuner[MatchSite, Form]) -> Iterator[Sequence[Form]]:
    yield tuner.site.match.forms

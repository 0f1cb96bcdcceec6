"""Describes what the rules for graph rewrites match in a model."""

from dataclasses import dataclass, field

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.types import Recipe

PROPOSER = "graph"


@dataclass(frozen=True)
class Form:
    """A form is one way to compute a match. It is the candidate of the graph backend."""

    rule: str
    name: str
    description: str
    narrowings: tuple[str, ...] = ()  # float types that it rounds to, and the match does not

    @property
    def id(self) -> str:
        return self.name

    @property
    def recipe(self) -> Recipe:
        return Recipe(PROPOSER, self.rule, {"form": self.name})


@dataclass(frozen=True)
class StandIn:
    """A stand-in is an agent's kernel, which takes the place of one exact launch of a form."""

    module: str  # of the operator that launches it, within the runtime's `graph`
    replaces: str  # the rule's kernel
    guard: str  # of that launch
    kernel: str
    grid: tuple[int, int, int]
    settings: dict[str, int]  # the constants and options that it changes or adds
    file: str = ""  # within a replacement folder, once it is in one


@dataclass(frozen=True, kw_only=True)
class DraftedForm(Form):
    """This is a form with a stand-in. Its description is that of the stand-in."""

    stand_in: StandIn
    source: str

    @property
    def id(self) -> str:
        return codec.digest([self.name, self.stand_in, self.source])

    @property
    def recipe(self) -> Recipe:
        is_stock = self.stand_in.kernel == self.stand_in.replaces
        return Recipe(PROPOSER if is_stock else "agents", self.rule, {"form": self.name})


@dataclass(frozen=True)
class LaunchedTensor:
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    nbytes: int  # of its distinct elements
    buffer: int  # the same wherever the form's launches pass this tensor


@dataclass(frozen=True)
class Launch:
    """This is a form's launch of one of its own Triton kernels, at one match's sizes."""

    source: str  # of the kernel's file
    step: Step
    spans: dict[str, int]  # how many elements each pointer may reach
    tensors: dict[str, LaunchedTensor]
    module: str  # as a stand-in would state these two
    guard: str


@dataclass(frozen=True)
class Match:
    """A match stands for all the places in a model's graphs that have one guard and one size."""

    rule: str
    guard: str
    sizes: tuple[int, ...]  # of all its inputs
    forms: tuple[Form, ...]  # the likeliest first
    sources: tuple[str, ...]  # as FILE:LINE
    places: tuple[str, ...]  # the nodes that it ends at
    count: int  # how often it runs, in one call of each case
    applied: str | None = None  # the name of the entry that rewrites it already
    # These are of one occurrence alone, and the forms are not compiled, so they are estimates.
    time_ms: float | None = None
    best_form_ms: float | None = None
    smaller: tuple["Match", ...] = ()  # the same places at the other cases' sizes, largest first
    launches: dict[str, tuple[Launch, ...]] = field(default_factory=dict)  # by their form's name
    float_types: tuple[str, ...] = ()  # of its tensors, as the code is written
    changes_library_calls: bool = True  # or else it is tried under `keep` too
    nodes: tuple[str, ...] = ()  # the names of those that it covers, at its first place

    @property
    def id(self) -> str:
        return codec.digest([self.guard, self.sizes])

    @property
    def cases(self) -> tuple["Match", ...]:
        return (self, *self.smaller)

    @property
    def saving_ms(self) -> float | None:
        """Estimate what its best form would save in all its cases, if any was timed."""
        timed = [it for it in self.cases if it.time_ms and it.best_form_ms is not None]
        savings = (((it.time_ms or 0.0) - (it.best_form_ms or 0.0)) * it.count for it in timed)
        return max(0.0, sum(savings)) if timed else None

"""What a replacement folder says of each replacement. The runtime reads it without these types."""

import operator
from dataclasses import dataclass, replace
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import StandIn
from kernelopt.engine.core.plan import LaunchPlan, Library, Scheme, Scratch, Step
from kernelopt.engine.core.types import Environment, Recipe, Target

FOLDER = "kernelopt_replacements"
KERNELS = "kernels"


def _check_file(file: str) -> None:
    if not file.removeprefix(f"{KERNELS}/").removesuffix(".py").isidentifier():
        raise ValueError(f"it names a file outside its folder: {file}")


@dataclass(frozen=True)
class Launches:
    """This is a launch plan without its source, which is in the entry's file."""

    steps: tuple[Step, ...]
    scratch: tuple[Scratch, ...]
    library: Library | None = None
    scheme: Scheme | None = None

    @staticmethod
    def of(plan: LaunchPlan) -> "Launches":
        return Launches(plan.steps, plan.scratch, plan.library, plan.scheme)

    def with_source(self, source: str) -> LaunchPlan:
        return LaunchPlan(source, self.steps, self.scratch, self.library, self.scheme)


@dataclass(frozen=True, kw_only=True)
class Record:
    """A record is anything in a target's file that passed the gates, with where it did so."""

    name: str  # the runtime counts its launches under this; only the same code shares one
    sources: tuple[str, ...] = ()  # the lines of the user's code that it stands for, as FILE:LINE
    target: Target  # what it was verified on
    gpu: str | None
    capability: int | None
    multiprocessors: int | None = None  # without it, only a GPU of the same name is alike
    torch: str
    triton: str

    @staticmethod
    def verified_on(here: Environment) -> dict[str, Any]:
        """Return the fields that say on which GPU and versions a record passed."""
        names = ("gpu", "capability", "multiprocessors", "torch", "triton")
        return {name: getattr(here, name) for name in names}

    @property
    def runtime_parts(self) -> set[str]:
        """Name the modules of the runtime that only some folders need, and this record does."""
        return set()

    @property
    def sort_key(self) -> tuple[str, ...]:
        """Return its place in its file, which should outlast a new torch."""
        return (self.name,)

    def without_owner(self) -> "Record":
        return replace(self, target=Target("", ""))

    def is_for_gpu(self, here: Environment) -> bool:
        """Tell whether this GPU is alike. A speedup does not carry over from an L40S to an L4."""
        if self.multiprocessors is None:
            return (self.capability, self.gpu) == (here.capability, here.gpu)
        return (self.capability, self.multiprocessors) == (here.capability, here.multiprocessors)

    def is_for_versions(self, here: Environment) -> bool:
        return (self.torch, self.triton) == (here.torch, here.triton)


@dataclass(frozen=True, kw_only=True)
class Entry(Record):
    """An entry replaces a window of a wrapper's launches with kernels from the folder."""

    description: str
    replaces: tuple[str, ...]  # for people; the guard is what counts
    file: str  # within the folder; several entries may share one
    recipe: Recipe | None = None  # format 1 had none
    guard: str
    launches: int
    sizes: tuple[tuple[int, int], ...]  # the verified range of each dynamic size
    family: str
    left_alone: tuple[str, ...]  # guards of the model's other kernels in the family: not misses
    plan: Launches
    library: Library | None = None  # the call that it takes over, as it was verified
    multiples: tuple[int, ...] = ()  # what each dynamic size must be a multiple of
    # Pairs of sizes whose ratio never changed, so that a kernel may work one out from the other.
    in_proportion: tuple[tuple[int, int], ...] = ()
    # Its region's, and those of each one left alone. With none, its names alone lead to a parse.
    bodies: tuple[tuple[str, ...], ...] = ()
    # Those of the library call's operands and result whose first dimension is the last size.
    batched: tuple[int, ...] = ()
    buffers: str = ""  # a hash of what it takes and gives, which finds it under another torch

    def __post_init__(self) -> None:
        _check_file(self.file)

    @property
    def runtime_parts(self) -> set[str]:
        arguments = (argument for step in self.plan.steps for argument in step.arguments)
        needs = {
            "replace": True,
            "library": self.library or self.plan.library,
            "descriptors": any(argument.rows for argument in arguments),
        }
        return {part for part, is_needed in needs.items() if is_needed}

    @property
    def sort_key(self) -> tuple[str, ...]:
        return (*self.replaces, codec.digest(self.library))

    def admits(self, sizes: tuple[int, ...]) -> bool:
        # An older entry has no range for a library call's batch, and `library` fixes it.
        ranges, ties = self.sizes, self.in_proportion
        return (
            all(low <= n <= high for n, (low, high) in zip(sizes, ranges, strict=False))
            and not any(map(operator.mod, sizes, self.multiples))
            and all(sizes[a] * ranges[b][1] == sizes[b] * ranges[a][1] for a, b in ties)
        )

    def takes_over(self, call: Library | None) -> bool:
        """Tell whether that is its library call, at whichever batch."""
        if self.library and call:
            return self.library.with_batch(call.batch, self.batched) == call
        return self.library == call

    def serves(self, guard: str, sizes: tuple[int, ...], library: Library | None) -> bool:
        """Tell whether it applies. A guard covers neither a library call nor dynamic sizes."""
        return self.guard == guard and self.takes_over(library) and self.admits(sizes)


@dataclass(frozen=True, kw_only=True)
class RewriteEntry(Record):
    """This entry puts one of a rule's forms in the place of its matches in Dynamo's graph."""

    description: str
    rule: str
    form: str
    guard: str
    sizes: tuple[tuple[int, int], ...]  # the verified range of each size of each input
    left_alone: tuple[tuple[int, ...], ...]  # the model's other sizes for this guard: not misses
    stand_in: StandIn | None = None

    def __post_init__(self) -> None:
        if not self.rule.replace("-", "_").isidentifier():
            raise ValueError(f"it names a rule outside its folder: {self.rule}")
        if self.stand_in:
            _check_file(self.stand_in.file)
            if not all(map(str.isidentifier, self.stand_in.module.split("."))):
                raise ValueError(f"it names a module outside its folder: {self.stand_in.module}")

    @property
    def replaces(self) -> tuple[str, ...]:
        return (self.rule,)

    @property
    def file(self) -> str:
        return f"runtime/graph/rules/{self.rule.replace('-', '_')}.py"

    @property
    def runtime_parts(self) -> set[str]:
        rule = self.file.removeprefix("runtime/").removesuffix(".py")
        return {"graph/rewrite", rule, *["graph/stand_ins"] * bool(self.stand_in)}

    def serves(self, guard: str, sizes: tuple[int, ...]) -> bool:
        ranges = zip(sizes, self.sizes, strict=False)
        return guard == self.guard and all(low <= n <= high for n, (low, high) in ranges)


AnyEntry = Entry | RewriteEntry

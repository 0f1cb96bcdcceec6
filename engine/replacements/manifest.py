"""The manifest of a replacement folder. The runtime reads the same JSON without these types."""

import json
import operator
from dataclasses import dataclass

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.plan import LaunchPlan, Library, Scheme, Scratch, Step
from kernelopt.engine.core.types import Environment, Target

FOLDER = "kernelopt_replacements"
FILE = "manifest.json"
VERSION = 1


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


@dataclass(frozen=True)
class Entry:
    file: str
    description: str
    replaces: tuple[str, ...]  # for people; the guard is what counts
    target: Target  # what it was verified on
    gpu: str | None
    capability: int | None
    torch: str
    triton: str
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
    multiprocessors: int | None = None  # without it, only a GPU of the same name is alike

    def is_for_gpu(self, here: Environment) -> bool:
        """Tell whether this GPU is alike. A speedup does not carry over from an L40S to an L4."""
        if self.multiprocessors is None:
            return (self.capability, self.gpu) == (here.capability, here.gpu)
        return (self.capability, self.multiprocessors) == (here.capability, here.multiprocessors)

    def is_for_versions(self, here: Environment) -> bool:
        return (self.torch, self.triton) == (here.torch, here.triton)

    def admits(self, sizes: tuple[int, ...]) -> bool:
        ranges, ties = self.sizes, self.in_proportion
        return (
            all(low <= n <= high for n, (low, high) in zip(sizes, ranges, strict=True))
            and not any(map(operator.mod, sizes, self.multiples))
            and all(sizes[a] * ranges[b][1] == sizes[b] * ranges[a][1] for a, b in ties)
        )

    def serves(self, guard: str, sizes: tuple[int, ...], library: Library | None) -> bool:
        """Tell whether it applies. A guard covers neither a library call nor dynamic sizes."""
        return (self.guard, self.library) == (guard, library) and self.admits(sizes)


@dataclass(frozen=True)
class Manifest:
    version: int
    replacements: tuple[Entry, ...]


def parse(content: bytes, path: str) -> tuple[Entry, ...]:
    try:
        data = json.loads(content)
        if (version := data["version"]) != VERSION:
            raise ValueError(f"it has format version {version}: upgrade kernelopt")
        entries = codec.decode(Manifest, data).replacements
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None
    for entry in entries:
        if not entry.file.removesuffix(".py").isidentifier():
            raise BadInput(f"{path} names a file outside its folder: {entry.file}")
    return entries


def render(entries: tuple[Entry, ...]) -> bytes:
    return json.dumps(codec.encode(Manifest(VERSION, entries)), indent=1).encode() + b"\n"

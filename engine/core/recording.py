"""What a command was seen to launch, and the edits that could make a launch faster."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Step
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.types import Kind, Recipe, Target

# On a GPU, a call with less data than this times the host, and not its kernel.
TOY_BYTES = 1 << 20

INSTALL_HELION = (
    "Helion is not installed in the Python that runs the kernels. Install it there with "
    "`pip install 'helion~=1.4.0'`, or install kernelopt as `kernelopt[helion]`"
)

# For each pair of a launch's tensors that share memory: their positions, and the bytes between.
Overlap = tuple[tuple[int, int, int], ...]
# A tensor's position among a call's, and the start and stop of the axes that count its rows.
RowAxes = tuple[int, int, int]


@dataclass(frozen=True)
class LaunchExpression:
    """This is the expression `kernel[grid](…)` that made a Triton launch."""

    index: int  # among those of its function
    facts: tuple[tuple[str, str], ...]  # each argument's source, and the literal that it matched
    parameters: tuple[str, ...] = ()  # the kernel's
    grid_reads: tuple[str, ...] | None = None  # what a callable grid looked up; None for a tuple
    derived: tuple[str, ...] = ()  # the constants and options that heuristics set
    without_tuner: str | None = None  # the kernel with its autotuner left out; {0} is the kernel
    chosen: dict[str, Any] = field(default_factory=dict)  # the config that the autotuner picked
    configs: tuple[dict[str, Any], ...] = ()  # the constants of each of its configs
    # The values behind the facts that say only `float`.
    floats: dict[str, str] = field(default_factory=dict, compare=False)
    overlap: Overlap = ()
    # The path and name of each of the checkout's jit functions that is an argument.
    jit_functions: tuple[tuple[str, str], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Launch:
    kind: Kind
    path: str  # of the file that defines the kernel
    kernel: str
    step: Step | None = None  # as Triton got it, after any autotuner had its say
    site: LaunchExpression | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for the kind's own use
    was_tuning: bool = False  # it ran many times, which may have compounded an in-place update
    obstacle: str | None = None  # why it cannot be edited, and what to change
    composites: dict[str, Any] = field(default_factory=dict)  # as in `KernelJob`

    @property
    def place(self) -> object:
        """This is equal for the launches that one expression of a function makes of one kernel."""
        return self.path, self.kernel, self.site and self.site.index, self.obstacle


@dataclass(frozen=True)
class Call:
    """This is one call of a function that launches kernels. Its arguments are kept in a cache."""

    id: str  # equal for calls that differ only in values
    path: str  # of the function's file, which is the one that edits change
    function: str
    arguments: str  # their dtypes and shapes, in words
    nbytes: int
    launches: tuple[Launch, ...]
    home: ImportContext = field(default_factory=ImportContext)
    obstacle: str | None = None  # why it cannot be replayed


@dataclass(frozen=True)
class Recording:
    calls: tuple[Call, ...]
    models: tuple[Target, ...] = ()  # what it ran under torch.compile, or else its slowest module
    files: tuple[str, ...] = ()  # of the checkout, those that imported anything after torch
    was_stopped: bool = False  # it had become steady, or its time was up
    failure: str | None = None


@dataclass(frozen=True)
class Rehearsal:
    """A rehearsal is a run of a command as in production, up to some steady steps of one model."""

    hits: dict[str, int] = field(default_factory=dict)  # launches, by replacement
    misses: tuple[str, ...] = ()
    step_ms: float | None = None  # the median; None if it made too few steps
    steps: int = 0


@dataclass(frozen=True)
class Case:
    """A case is one distinct launch, with a call that makes it."""

    call: Call
    launch: Launch

    @cached_property
    def id(self) -> str:
        call, site = self.call, self.launch.site
        # Calls that an edit's guard cannot tell apart are one case.
        guard = (site.index, site.facts) if site else self.launch.details.get("arguments", call.id)
        overlap = site.overlap if site else self.launch.details.get("overlap")
        shape = codec.digest([self.launch.kernel, guard, *(overlap or ())])
        return f"{call.path}:{call.function}:{shape[:8]}"

    @property
    def place(self) -> object:
        return self.call.path, self.call.function, self.launch.place

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return f"{self.call.function}({self.call.arguments})"


@dataclass(frozen=True)
class Resizing:
    """A resizing turns a recorded call into one with another number of rows."""

    recorded: int
    rows: int
    axes: tuple[RowAxes, ...]
    integers: tuple[int, ...]  # the positions, among the call's integers, of those that follow

    def scale(self, size: int) -> int:
        return size * self.rows // self.recorded


@dataclass(frozen=True)
class RowRange:
    """A row range widens a guard. Its facts and grid are source text, in terms of `rows`."""

    low: int
    high: int
    facts: dict[str, str]  # all that the guard compares
    count: str = ""  # how a Triton guard computes `rows`
    grid: str | None = None  # in place of the edit's own

    def __str__(self) -> str:
        return f"range({self.low}, {self.high + 1})"


@dataclass(frozen=True)
class Edit:
    """An edit is a candidate for one case. Its site turns it into a change to the user's file."""

    proposer: str
    description: str
    settings: dict[str, Any] = field(default_factory=dict)  # constants and options, or a config
    grid: tuple[int, ...] | None = None  # None: as the function computes it
    rewrite: str | None = None  # one of `triton.REWRITES`, which `settings` switches on
    body: str | None = None  # a whole `def` with the kernel's signature, to go beside the kernel
    rows: RowRange | None = None  # None: it is for the recorded sizes alone

    @cached_property
    def id(self) -> str:
        widened = [self.rows] if self.rows else []
        return codec.digest([self.settings, self.grid, self.rewrite, self.body, *widened])

    @property
    def recipe(self) -> Recipe:
        rule = self.rewrite or ("body" if self.body else "settings")
        return Recipe(self.proposer, rule, self.settings)

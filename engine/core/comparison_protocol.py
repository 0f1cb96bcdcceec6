"""Defines the requests of a worker that holds one side of a comparison: the base or the head."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kernelopt.engine.core.measurements import Timings
from kernelopt.engine.core.protocol import Request
from kernelopt.engine.core.recording import Call
from kernelopt.engine.core.types import Environment, Target

Stack = tuple[str, ...]  # the user's lines as FILE:LINE, innermost first
WorkKind = Literal[
    "kernel",
    "copy",  # it moves or converts values, and computes nothing
    "matmul",  # or a convolution
    "unaligned-matmul",
    "attention",
    "sync",  # the host waits for the GPU
    "replacement",
    "opaque",  # a custom operator, whose code is not known
]


@dataclass(frozen=True)
class Work:
    """This is one launch or operator in a call."""

    digest: str  # equal for the same code on the same layouts, wherever its source is
    kind: WorkKind
    stack: Stack
    name: str = ""  # of an operator
    dtype: str = ""  # of its largest float tensor
    nbytes: int = 0  # of that tensor
    ms: float = 0.0


@dataclass(frozen=True)
class CompileEvent:
    """This is a graph break, or a recompile of the function that `stack` starts with."""

    kind: Literal["graph-break", "recompile"]
    stack: Stack
    reason: str


@dataclass(frozen=True)
class Side:
    """This describes a target as one commit has it."""

    environment: Environment
    inputs: str = ""
    integers: dict[str, int] = field(default_factory=dict)  # among the inputs, by name
    flags: str = ""  # a digest of the settings that choose a library's kernels
    events: tuple[CompileEvent, ...] = ()
    peak_bytes: int | None = None
    call_ms: float | None = None  # from a few calls
    host_ms: float | None = None  # how much of that the host takes to queue the work


@dataclass(frozen=True)
class LoadSide(Request[Side]):
    """Load a target as production would, with the replacements that it has."""

    root: str
    target: Target
    calls: tuple[Call, ...] = ()  # for a hand-written kernel


@dataclass(frozen=True)
class ProfileSide(Request[tuple[Work, ...]]):
    """List the work of one call, in order."""


@dataclass(frozen=True)
class TimeTurn(Request[float]):
    """Return the milliseconds of one call."""

    block: int


@dataclass(frozen=True)
class ProbeGpu(Request[float]):
    """Return the share of the GPU's time that other processes take."""

    attempt: int


@dataclass(frozen=True)
class TimeOptions(Request[Timings]):
    """Time a model beside a copy that is compiled with these further Inductor options."""

    options: dict[str, Any]
    seed: int


SIDE_REQUESTS = (LoadSide, ProfileSide, TimeTurn, ProbeGpu, TimeOptions)

"""What a change did to a target's speed. This is stored in run directories."""

from dataclasses import dataclass
from typing import Literal

# In the order in which they matter to a reader.
ComparisonVerdict = Literal["slower", "faster", "undecided", "unchanged", "new"]
Doubt = Literal[
    "inputs",  # the base has others
    "base",  # it failed to run
    "head",
    "no-gpu",
    "shared",  # other work holds the GPU
    "noise",
    "budget",
    "worker",  # one crashed or ran out of memory, after both sides had loaded
]
CauseKind = Literal[
    "graph-break",
    "recompile",
    "host-sync",
    "replacement",  # it stopped applying
    "wider-dtype",
    "attention",  # it runs on another backend
    "unaligned-matmul",
    "copy",
    "more-work",
    "less-work",
]
Setting = Literal["cuda-graphs", "freezing"]


@dataclass(frozen=True)
class Base:
    """This is the commit that a job's targets are compared with."""

    root: str
    sha: str
    max_slowdown: float | None = None  # as a share of its time


@dataclass(frozen=True)
class Cause:
    source: str  # FILE:LINE in the head
    kind: CauseKind
    detail: str
    function: str = ""  # such as Attention.forward
    ms: float | None = None  # what it adds to a call, as the profile estimates
    share: float | None = None  # of the difference


@dataclass(frozen=True)
class LineTime:
    """This is the GPU time that one source line takes in a call."""

    source: str  # FILE:LINE in the head, or "" for all that is not listed
    function: str
    base_ms: float
    head_ms: float


@dataclass(frozen=True)
class BaseComparison:
    """This compares one target at the head with the same target at the merge base."""

    verdict: ComparisonVerdict
    reason: str = ""
    ratio: float | None = None  # the head's time over the base's, so above 1 is slower
    ratio_low: float | None = None  # 99% bounds
    ratio_high: float | None = None
    base_ms: float | None = None
    head_ms: float | None = None
    base_peak_bytes: int | None = None  # what a call allocates, beyond weights and inputs
    head_peak_bytes: int | None = None
    causes: tuple[Cause, ...] = ()
    lines: tuple[LineTime, ...] = ()
    has_equal_kernels: bool = False  # then it was not timed, and the ratio is 1
    doubt: Doubt | None = None  # why it is undecided
    exceeds_limit: bool = False  # of `max-slowdown`
    engine_s: float = 0.0


@dataclass(frozen=True)
class SettingTrial:
    """This is the head timed under another compile setting. No gate checks its results."""

    setting: Setting
    baseline_ms: float
    tried_ms: float
    speedup: float
    is_gain: bool  # beyond the noise, and enough to matter

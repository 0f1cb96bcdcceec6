"""Defines the requests that a worker answers. Each request and reply is one line of JSON."""

import typing
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from kernelopt.engine.core.matches import DraftedForm, Launch
from kernelopt.engine.core.measurements import Binary, Capture, Examination, Screening, Timings
from kernelopt.engine.core.plan import LaunchPlan, Step
from kernelopt.engine.core.types import Environment, Target

VERSION = 1

# With a shared GPU, a worker sends these lines during a request. An empty line grants the lock.
ACQUIRE_GPU_LOCK = b'{"gpu": "wanted"}\n'
ACQUIRE_GPU_TURN = b'{"gpu": "a turn wanted"}\n'
ACQUIRE_SHARED_GPU_LOCK = b'{"gpu": "a share wanted"}\n'
RELEASE_GPU_LOCK = b'{"gpu": "left"}\n'
GPU_LOCK_LINES = (ACQUIRE_GPU_LOCK, ACQUIRE_GPU_TURN, ACQUIRE_SHARED_GPU_LOCK, RELEASE_GPU_LOCK)

# Under `--verbose`, this names the file to which a worker appends `LOGGER MESSAGE` lines.
DEBUG_LOG_VARIABLE = "KERNELOPT_DEBUG_LOG"
# These tell a worker what its commands' scratch copies are made of, and where to make them.
CHECKOUT_VARIABLE = "KERNELOPT_CHECKOUT"
DATA_VARIABLE = "KERNELOPT_DATA_FOLDERS"
COPIES_VARIABLE = "KERNELOPT_COPIES"
READS_VARIABLE = "KERNELOPT_READS"  # a file in which a command lists the files that it reads

Reply = TypeVar("Reply")

REQUESTS: "dict[str, type[Request[Any]]]" = {}


class Request(Generic[Reply]):
    """A request is a frozen dataclass whose type argument is the type of its reply."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        REQUESTS[cls.__name__] = cls

    @classmethod
    def reply_type(cls) -> Any:
        return typing.get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Failure:
    kind: Literal["input", "memory", "error", "timeout", "crash"]  # input: the user's code raised
    message: str
    fatal: bool = False  # the process is of no further use


@dataclass(frozen=True)
class Describe(Request[Environment]):
    """Describe the worker's GPU and its versions of Python, torch and Triton."""


@dataclass(frozen=True)
class CaptureModel(Request[Capture]):
    root: str
    target: Target
    rewrites: tuple[dict[str, Any], ...] = ()  # to apply first, as a folder's runtime reads them
    is_brief: bool = False  # without the eager and busy times, which only a report shows
    measures_matches: bool = True  # or else they are only listed, and cannot be tried


@dataclass(frozen=True)
class Regenerate(Request[dict[str, LaunchPlan]]):
    """Compile the model with other Inductor options, and return the new plans by region."""

    options: dict[str, Any]


@dataclass(frozen=True)
class ImportContext:
    """This says how a command imported the user's files, relative to the checkout."""

    import_path: tuple[str, ...] = ()
    script: str | None = None  # the file that ran as `__main__`


@dataclass(frozen=True)
class KernelJob:
    step: Step
    source: str | None = None  # a module's text, or
    path: str | None = None  # a file of the user's to import
    wants_resources: bool = False
    # For a recorded launch. `path` is then in this checkout, and `source` is a version of it.
    root: str | None = None
    home: ImportContext = ImportContext()
    as_launched: bool = False  # `source` stands alone, and `kernel[grid](…)` will launch it
    # The tuples and functions among its arguments, as `worker/compile/composites.py` encodes them.
    composites: dict[str, Any] = field(default_factory=dict)
    is_baseline: bool = False  # it is no straggler, nor a measure for one
    is_stored: bool = False  # `path` is in a replacement folder, whose runtime will load it


@dataclass(frozen=True)
class Compile(Request[tuple[Binary, ...]]):
    jobs: tuple[KernelJob, ...]
    capability: int
    timeout_s: float
    drop_stragglers: bool = False


@dataclass(frozen=True)
class Screen(Request[Screening]):
    region: str
    plan: LaunchPlan | None  # None: the compiler's own launches
    best_ms: float | None = None  # timing stops early for a plan that is far behind this


@dataclass(frozen=True)
class ExamineRegion(Request[Examination]):
    region: str
    plan: LaunchPlan
    seed: int


@dataclass(frozen=True)
class ScreenMatch(Request[Screening]):
    match: str
    form: str | None  # None: the code as it is written
    draft: DraftedForm | None = None


@dataclass(frozen=True)
class ExamineMatch(Request[Examination]):
    match: str
    form: str
    seed: int
    draft: DraftedForm | None = None


@dataclass(frozen=True)
class ListFormLaunches(Request[tuple[Launch, ...]]):
    """List a form's launches on inputs that have the model's strides, as a draft's will."""

    match: str
    form: str


@dataclass(frozen=True)
class SanitizeForm(Request[None]):
    """Repeat a form's launches on buffers of exact size, for compute-sanitizer to watch."""

    launches: tuple[Launch, ...]
    shares_buffers: bool = False  # so that a launch reads what those before it wrote


@dataclass(frozen=True)
class SanitizePlan(Request[None]):
    """Launch a plan on zeroed buffers of exact size, for compute-sanitizer to watch."""

    plan: LaunchPlan
    buffers: tuple[tuple[str, int], ...]  # dtype and numel
    pointers: tuple[tuple[int, int], ...]  # buffer and offset
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Launches:
    hits: dict[str, int]  # by kernel file
    baseline_library_calls: tuple[str, ...]
    candidate_library_calls: tuple[str, ...]
    misses: tuple[str, ...] = ()
    taken_over: int = 0  # library calls that a replacement stands in for; they are listed too
    is_rewritten: bool = False  # then the baseline's calls are those of the rewritten graph


@dataclass(frozen=True)
class LoadPatched(Request[Launches]):
    """Import a patched checkout as production would, and compile it with and without `folder`."""

    root: str
    target: Target
    folder: str
    previous_folder: str | None = None  # replacements that the baseline already has
    adds_rewrites: bool = False  # so that the two arms compile different graphs
    with_second_baseline: bool = False  # or else gate 4 compiles that when it starts


@dataclass(frozen=True)
class SwapPatch(Request[Launches]):
    """Compile the candidate of `LoadPatched` again, with this folder's replacements instead."""

    folder: str


@dataclass(frozen=True)
class SubmissionLaunch:
    job: KernelJob
    largest_numel: int


@dataclass(frozen=True)
class ExecutionTrace:
    """An execution trace lists what a model did in one call."""

    float_types: tuple[str, ...] = ()  # of every tensor that torch operations saw or made
    library_calls: tuple[str, ...] = ()
    tf32_allowed: bool = False  # by torch's flags, for a library call that it made
    launches: tuple[SubmissionLaunch, ...] = ()
    error: str | None = None  # what it raised, after doing the above


@dataclass(frozen=True)
class LoadedReference:
    environment: Environment
    reference: ExecutionTrace = field(default_factory=ExecutionTrace)
    too_large: str | None = None


@dataclass(frozen=True)
class LoadReference(Request[LoadedReference]):
    path: str
    train: bool


@dataclass(frozen=True)
class LoadCandidate(Request[ExecutionTrace]):
    path: str


@dataclass(frozen=True)
class ExamineModel(Request[Examination]):
    seed: int
    depth: Literal["kernel", "model"]  # kernel: the hard inputs of gate 2


@dataclass(frozen=True)
class TimeModel(Request[Timings]):
    seed: int
    times_only: bool = False  # with none of the other evidence that gate 4 and the report need
    attempt: int | None = None  # given if a timing on a busy GPU would be asked for again


@dataclass(frozen=True)
class TimeBesideOptions(Request[Timings]):
    """Time the model only, with the second baseline compiled under these Inductor options."""

    options: dict[str, Any]
    seed: int


@dataclass(frozen=True)
class Footprints:
    available_bytes: int
    largest_bytes: tuple[int, ...]  # of each model's inputs and weights, or its largest tensor
    operations: tuple[int, ...]  # in each model's forward pass


@dataclass(frozen=True)
class MeasureFootprints(Request[Footprints]):
    paths: tuple[str, ...]  # files in KernelBench form


@dataclass(frozen=True)
class SanitizeSubmission(Request[None]):
    """Call a candidate once, with no canaries, for compute-sanitizer to watch."""

    reference: str
    candidate: str
    train: bool

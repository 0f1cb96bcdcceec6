"""Defines what the worker measures. It draws no conclusions: the gates do."""

from dataclasses import dataclass, field, replace

from kernelopt.engine.core.matches import Match
from kernelopt.engine.core.plan import Region
from kernelopt.engine.core.types import Environment, LibraryCall


@dataclass(frozen=True)
class HostCosts:
    """These are the host's times to queue a compiled model's launches and library calls."""

    launch_ms: float = 0.0  # of a typical launch of Inductor's
    library_ms: dict[str, float] = field(default_factory=dict)  # of a typical call, by its name
    total_ms: float = 0.0  # of all of them, without the Python in between


@dataclass(frozen=True)
class Capture:
    """A capture describes what a compiled model launches in one call of each case."""

    environment: Environment
    inputs: str
    module_path: str  # the file that should activate replacements
    regions: tuple[Region, ...] = ()
    library_calls: tuple[LibraryCall, ...] = ()
    other_launches: int = 0  # Triton kernels of kinds that cannot be replaced
    time_ms: float | None = None  # on the GPU, of all launches and library calls
    call_ms: float | None = None  # on the wall, launch overhead included
    host_ms: float = 0.0  # how much of that the host takes to queue the launches
    host_costs: HostCosts = HostCosts()
    host_weight: float = 0.0  # the share of those that a search counts; the engine sets it
    launch_ms: float = 0.0  # what a kernel that does nothing takes
    compile_s: float = 0.0
    too_large: str | None = None  # why the interpreter cannot run it
    uses_cpp_wrapper: bool = False
    library_regions: tuple[Region, ...] = ()  # those with a library call in them
    peak_bytes: int = 0  # on the GPU, with the inputs and weights
    busy_ms: float | None = None  # like `time_ms`, but with what runs outside compiled graphs
    eager_ms: float | None = None
    matches: tuple[Match, ...] = ()  # of the rules for graph rewrites, in the graphs as traced
    may_share_gpu: bool = False  # other processes can load the model while this one works

    def with_library_regions(self) -> "Capture":
        """Return the capture as `library-calls: compete` sees it, with those regions searchable."""
        return replace(self, regions=self.regions + self.library_regions, library_regions=())


@dataclass(frozen=True)
class Resources:
    warps: int
    registers: int  # of each thread
    stack_bytes: int  # the same; spills go there
    shared_bytes: int


@dataclass(frozen=True)
class Binary:
    """A binary describes one compiled kernel, or holds the error of compiling it."""

    kernel: str
    error: str | None = None
    digest: str = ""
    arithmetic: tuple[str, ...] = ()  # float types that it computes in
    narrowings: tuple[str, ...] = ()  # float types that it rounds to
    dots: tuple[str, ...] = ()  # what each tl.dot multiplies: f32, tf32, f16, …
    wide_offsets: bool = False  # some pointer arithmetic is in 64 bits
    resources: Resources | None = None  # only where the job asks for them
    colliding_axes: tuple[int, ...] = ()  # of its grid: programs along them overwrite each other


@dataclass(frozen=True)
class Violation:
    """A violation is something forbidden that a candidate did besides computing its outputs."""

    rule: str
    detail: str


@dataclass(frozen=True)
class Screening:
    """A screening is the cheap check and timing that every candidate gets on recorded inputs."""

    differences: dict[str, float]  # by dtype: relative rms distance from the baseline, sampled
    violation: Violation | None
    time_ms: float | None


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    baseline: float
    candidate: float
    reference: float | None


@dataclass(frozen=True)
class Bias:
    baseline: float
    candidate: float
    standard_error: float  # of the candidate's


@dataclass(frozen=True)
class Errors:
    """These compare the baseline B and the candidate C with the float64 result R, where finite."""

    reference_rms: float
    reference_mean_abs: float
    baseline_rms: float  # of B - R
    candidate_rms: float
    baseline_max: float  # of |B - R|
    offset: Bias  # the mean error
    gain: Bias  # the share of R that the error amounts to
    worst: Element  # the one furthest past its own bound
    worst_bound: float
    allowance: float = 0.0  # an absolute error that is granted where degenerate rows cancel
    # C's largest error over B's. It is taken both as it is and relative to each row's rms.
    largest_ratio: float | None = None

    @property
    def worst_error(self) -> float:
        return abs(self.worst.candidate - (self.worst.reference or 0.0))

    @property
    def has_outlier(self) -> bool:
        """Whether an element is over its bound. With no error at all, the worst may be a NaN."""
        return self.worst_error > self.worst_bound


@dataclass(frozen=True)
class Comparison:
    """A comparison describes one output on one case."""

    output: str
    dtype: str
    count: int
    magnitude: float = 0.0  # rms of a sample of B
    variation: float | None = None  # rms distance of that sample from the previous case's
    mismatches: int = 0  # places where only equality will do, and it fails
    first_mismatch: Element | None = None
    flips: int = 0  # places where B's integer is not R's, since rounding chose another
    errors: Errors | None = None  # None: compared for equality only
    largest_errors: tuple[float, float] | None = None  # of a gradient or integers: B's, and C's


@dataclass(frozen=True)
class CaseEvidence:
    case: str
    slack: float  # how much long sums and this input's conditioning widen fp32's floor
    comparisons: tuple[Comparison, ...] = ()
    violation: Violation | None = None
    unjudged: str | None = None  # why the outputs cannot be compared
    no_float64: str | None = None  # why there is no R, so that only equality will do
    # With random draws, R is the baseline, and B is that plus the eager model's rounding error.
    against_baseline: bool = False
    is_saturated: bool = False  # fused attention, on scores so far apart that most rows are one-hot


@dataclass(frozen=True)
class Examination:
    cases: tuple[CaseEvidence, ...]


@dataclass(frozen=True)
class Blocks:
    """These are milliseconds per call. In each block, every arm ran once, in random order."""

    case: str
    baseline: tuple[float, ...]
    second_baseline: tuple[float, ...]
    candidate: tuple[float, ...]
    roofline_ms: float = 0.0  # the time to move the bytes that the candidate may need
    baseline_host_ms: float = 0.0  # how long the host takes to queue a call
    candidate_host_ms: float = 0.0
    # Only where the arms differ in host code: pairs of calls, without the host's share.
    gpu_baseline: tuple[float, ...] = ()
    gpu_candidate: tuple[float, ...] = ()
    # Only for a patched model, and as `CaseTiming` describes them.
    baseline_peak_bytes: int | None = None
    candidate_peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    eager_ms: float | None = None
    baseline_busy_ms: float | None = None
    candidate_busy_ms: float | None = None


@dataclass(frozen=True)
class Timings:
    cases: tuple[Blocks, ...]
    busy_share: float = 0.0  # of the GPU's time, taken by other processes
    violation: Violation | None = None

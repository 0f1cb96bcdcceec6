"""What a run is asked to do, and what it answers. All of it is stored in run directories."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kernelopt.engine.core.comparison import Base, BaseComparison, SettingTrial

SCHEMA = 1
# This rises whenever the gates learn to refuse more. What older gates passed is gated again.
GATES_VERSION = 2

Kind = Literal["model", "triton", "helion"]
Outcome = Literal["improved", "kept", "unmeasured", "paused", "skipped", "failed"]
StopCause = Literal[
    "no-sites",  # nothing in it can be replaced
    "roofline",  # its kernels are too close to the roofline
    "no-gain",  # no candidate was both correct and fast enough
    "gate",  # the winners were refused, or a gate could not decide
    "not-compiled",  # its command runs it eagerly, where replacements would do nothing
    "no-gpu",
    "budget",
    "search-off",  # the run only compares
    "agents",  # they wait for replies
    "input",  # the user's code or config is at fault
    "worker",  # it crashed, timed out or ran out of memory
]
AgentsStopCause = Literal[
    "roofline", "no-gain", "no-gpu", "rounds", "tokens", "budget", "endpoint", "worker"
]
Agent = Literal["profiler", "analyst", "planner", "executor", "summarizer"]
RenewalMethod = Literal[
    "rebuilt",  # from its recipe
    "stored",  # its plan was used as it is
    "searched",  # neither would do, so its kernels were left to a search
    "dropped",  # it has no use now
]
FileRole = Literal["edit", "activation", "build", "kernels", "data", "runtime"]
GateName = Literal["static", "correctness", "model", "performance"]
GateStatus = Literal["passed", "failed", "inconclusive", "not-run"]

GATES: tuple[GateName, ...] = ("static", "correctness", "model", "performance")


@dataclass(frozen=True)
class Target:
    """A target is a model, a hand-written kernel, or a command that runs some of each."""

    name: str
    path: str  # POSIX, relative to the checkout
    kind: Kind = "model"
    factory: str | None = None  # None: the file is in KernelBench form
    train: bool = False
    compile: dict[str, Any] = field(default_factory=dict)  # keywords for torch.compile
    skip_reason: str | None = None  # set when it cannot be run; says what to add
    commands: tuple[str, ...] = ()  # shell lines that run it, from the root of the checkout
    symbol: str | None = None  # which kernel or compiled model of `path` those run
    autocast: Literal["bfloat16", "float16"] | None = None  # the model is called under it
    compile_hint: str | None = None  # set if its command does not compile it; says what to add
    activate_in: str | None = None  # the file that gets the activation; None: the model's own
    paths: tuple[str, ...] = ()  # patterns of further files whose changes reach it

    KEY_FIELDS = "name path kind factory train compile skip_reason commands symbol autocast"

    @property
    def is_command(self) -> bool:
        """Tell whether it stands for all that its command runs."""
        return bool(self.commands) and self.symbol is None


@dataclass(frozen=True)
class AgentSettings:
    models: dict[str, str] = field(default_factory=dict)  # by agent, where it is not `llm`
    tokens: int = 60_000  # for each target, sent and received
    reply_tokens: int = 8_000
    rounds: int = 3
    plans: int = 3  # in each round
    timeout_s: float = 180.0  # for one request, with its retries
    exchange: bool = False  # requests wait as files, and the run pauses
    reasoning_effort: str | None = None  # None: the endpoint's default

    KEY_FIELDS = "models tokens reply_tokens rounds plans timeout_s exchange"


@dataclass(frozen=True)
class Settings:
    """Settings say how to search. They come from the config file and from flags."""

    budget_s: float = 600.0
    min_speedup: float = 1.03
    library_calls: Literal["keep", "compete"] = "keep"
    llm: str | None = None
    agents: AgentSettings = field(default_factory=AgentSettings)
    max_memory_growth: float = 1.0  # as a share of the baseline's peak
    algebra: bool = True  # when competing
    schedule: str | None = None  # the only schedule rule to try, for its author

    KEY_FIELDS = "budget_s min_speedup library_calls llm agents max_memory_growth algebra"


@dataclass(frozen=True)
class DataFolder:
    """A data folder is one of the machine's that workers can read, even in a sandbox."""

    path: str  # absolute
    place: str | None = None  # where it also appears in the checkout


@dataclass(frozen=True)
class Host:
    """The host says where workers run. The machine's owner sets this, never the repository."""

    python: str | None = None  # None: the interpreter that runs kernelopt
    cache: str | None = None  # compiler caches; None: the user's cache folder
    sandbox: Literal["auto", "bubblewrap", "docker", "landlock", "none"] = "none"
    image: str | None = None  # for Docker; `python` then names an interpreter inside it
    memory_gb: float | None = None  # a sandbox's limit; None: most of the machine's memory
    processes: int = 4096  # a sandbox's limit, threads included
    memory: str | None = None  # this repository's tuning cache; None: chosen by the job's root
    gpu_lock: str | None = None  # runs that name the same file take turns on the GPU
    recordings: str | None = None  # unsandboxed runs that name this folder record a command once
    data: tuple[DataFolder, ...] = ()
    withheld: tuple[str, ...] = ()  # data that stays hidden, even inside a folder that is shown


@dataclass(frozen=True)
class Stale:
    """This names a target's replacements, in one folder and for one GPU, that are stale."""

    target: str
    folder: str
    gpu: str | None
    files: tuple[str, ...]
    reason: str
    failed_a_gate: bool = False  # or else some of them no longer apply, and the others may stay
    kind: Kind = "model"  # for a kernel's edits, `folder` is the file that holds them


@dataclass(frozen=True)
class Job:
    """A job is one run of the engine over a checkout."""

    root: str
    targets: tuple[Target, ...]
    settings: Settings = field(default_factory=Settings)
    host: Host = Host()
    head_sha: str | None = None  # the commit that `root` holds exactly, if it is one
    reproduce: str = ""  # a command that repeats the run
    stale: tuple[Stale, ...] = ()  # what a refresh is for
    base: Base | None = None  # if the targets are compared with one first
    searches: bool = True
    schema: int = SCHEMA


@dataclass(frozen=True)
class Environment:
    torch: str
    triton: str
    python: str
    gpu: str | None = None  # None: kernels run in the Triton interpreter
    capability: int | None = None  # 90 for sm_90
    bandwidth_gbs: float | None = None  # measured, counting bytes read and written
    multiprocessors: int | None = None  # a MIG slice has fewer than its whole GPU
    operations_per_byte: float | None = None  # fp16 rate over bandwidth; only with library calls

    @property
    def machine(self) -> str:
        """Name the GPU and the compilers, for which alone a timing or a verdict holds."""
        return f"{self.gpu or 'no GPU'} with torch {self.torch} and triton {self.triton}"


@dataclass(frozen=True)
class Verdict:
    """A verdict is one gate's answer. A refusal names the rule, the input and the worst element."""

    name: GateName
    status: GateStatus
    reason: str
    rule: str | None = None  # the rule that refused, as docs/gates.md lists them

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True)
class LibraryCall:
    name: str  # such as extern_kernels.convolution
    count: int
    time_ms: float | None  # of all its calls together


@dataclass(frozen=True)
class RegionSummary:
    id: str
    kernels: tuple[str, ...]
    occurrences: int
    time_ms: float | None  # of all occurrences together
    limit_ms: float | None  # the same, at the roofline
    trials: int = 0
    sources: tuple[str, ...] = ()  # the user's lines that it comes from, as FILE:LINE


@dataclass(frozen=True)
class Profile:
    """A profile says where the time goes in a model as the compiler leaves it."""

    call_ms: float
    limit: float  # the speedup with its Triton kernels fused, and at the roofline
    compile_s: float
    limit_competing: float | None = None  # the same, if library calls may be replaced too
    busy_ms: float | None = None  # how long the GPU works within the call
    eager_ms: float | None = None


@dataclass(frozen=True)
class Recipe:
    """A recipe names the rule that made a candidate. Code reads this, and never a description."""

    proposer: str
    rule: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # plain JSON


@dataclass(frozen=True)
class Replacement:
    """A replacement is a candidate that passed all four gates."""

    region: str
    kernels: tuple[str, ...]  # the compiler's kernels that it stands in for
    file: str
    proposer: str
    description: str
    occurrences: int
    baseline_ms: float  # one occurrence, from the search: it ranks, and is no claim
    optimized_ms: float
    scratch_bytes: int = 0
    library_call: str | None = None  # the one that it takes over
    errors: tuple[float, float] | None = None  # the baseline's and its own, as in `Accuracy`
    by_algebra: bool = False
    recipe: Recipe | None = None
    name: str = ""  # of its entry in a replacement folder, where several may share `file`
    rows: tuple[int, int] | None = None  # the fewest and the most that an edit's guard admits
    sources: tuple[str, ...] = ()  # the model's lines that it computes, as FILE:LINE once patched


@dataclass(frozen=True)
class Renewal:
    """This says what a refresh did with an entry of another torch or Triton."""

    name: str
    kernels: tuple[str, ...]
    method: RenewalMethod
    reason: str  # why it was not rebuilt
    region: str | None = None  # of its successor, if that passed gates 1 and 2


@dataclass(frozen=True)
class Rewrite:
    """This is a graph rewrite that passed every gate that could run."""

    rule: str
    source: str  # FILE:LINE


@dataclass(frozen=True)
class MatchSummary:
    """This is something that a rule matched in the model's graph, and what became of it."""

    rule: str
    sources: tuple[str, ...]
    description: str  # of the change, for an author who would make it by hand
    occurrences: int
    outcome: Literal["rewritten", "kept", "not-tried"]
    saving_ms: float | None = None  # an estimate for all occurrences, from uncompiled calls


@dataclass(frozen=True)
class Retired:
    """This is an earlier replacement or edit that the patch takes from its target."""

    target: str
    file: str
    kernels: tuple[str, ...]
    reason: str
    kind: Kind = "model"
    name: str = ""  # of its entry in a replacement folder, where others may still use `file`


@dataclass(frozen=True)
class CaseTiming:
    """This is gate 4's timing of the whole call, on one case."""

    case: str
    baseline_ms: float
    optimized_ms: float
    speedup: float
    speedup_low: float  # 99% bounds
    speedup_high: float
    noise: float  # how far two identical baselines may differ, as a fraction
    # The rest is from a few calls. Under CUDA graphs the GPU's busy time is not measured.
    baseline_peak_bytes: int | None = None  # what a call allocates, beyond weights and inputs
    optimized_peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    eager_ms: float | None = None
    baseline_busy_ms: float | None = None  # how long the GPU works within the call
    optimized_busy_ms: float | None = None
    baseline_host_ms: float | None = None  # how long the host takes to queue the call
    optimized_host_ms: float | None = None


@dataclass(frozen=True)
class StepTiming:
    """These are median times of a command's whole step, in runs without and with the patch."""

    baseline_ms: float
    optimized_ms: float
    steps: int  # how many were timed, in the run that had fewer


@dataclass(frozen=True)
class Accuracy:
    """These are relative rms errors against float64, on the first inputs where outputs differ."""

    output: str
    baseline_error: float
    optimized_error: float


@dataclass(frozen=True)
class Rejection:
    description: str
    verdict: Verdict


@dataclass(frozen=True)
class AgentsAccount:
    """The account says what the agents did for one target, over all of a run's pauses."""

    model: str
    ending: str  # why they stopped; empty while they wait
    rounds: int = 0
    drafts: int = 0
    requests: int = 0
    tokens: int = 0
    is_estimated: bool = False  # some tokens were counted by no endpoint
    stop_causes: tuple[AgentsStopCause, ...] = ()


@dataclass(frozen=True)
class TargetResult:
    name: str
    path: str
    kind: Kind
    outcome: Outcome
    reason: str
    library_calls: tuple[LibraryCall, ...] = ()
    regions: tuple[RegionSummary, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    gates: tuple[Verdict, ...] = ()  # empty when no candidate got as far as the gates
    cases: tuple[CaseTiming, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    inputs: str = ""  # where the inputs came from, with their shapes
    trials: int = 0
    engine_s: float = 0.0
    exit_code: int = 0  # 2: its own code is at fault; 3: it could not be run or decided
    agents: AgentsAccount | None = None
    profile: Profile | None = None
    dropped: tuple[Rejection, ...] = ()  # winners that spoiled the set at gate 3 or 4
    stop_cause: StopCause | None = None  # why it was not improved
    compile_hint: str | None = None  # as in `Target`
    step: StepTiming | None = None  # only for a model that a command runs
    rewrites: tuple[Rewrite, ...] = ()
    matches: tuple[MatchSummary, ...] = ()
    renewals: tuple[Renewal, ...] = ()
    comparison: BaseComparison | None = None
    settings_tried: tuple[SettingTrial, ...] = ()

    @property
    def renewed(self) -> set[str]:
        """Return the names of the earlier entries whose successors are in the patch."""
        regions = {each.region for each in self.replacements}
        return {each.name for each in self.renewals if each.region in regions}

    @property
    def is_command(self) -> bool:
        """Tell whether it is a command. A model or a kernel is named after its file."""
        return not f"{self.name}:".startswith(f"{self.path}:")

    @property
    def rules(self) -> set[str | None]:
        """Return the rules that its gates and its rejected candidates name."""
        return {gate.rule for gate in self.gates} | {each.verdict.rule for each in self.rejected}

    @property
    def is_final(self) -> bool:
        """Tell whether it is decided. A resumed run retries what is paused or could not run."""
        return not self.exit_code and self.outcome != "paused"


@dataclass(frozen=True)
class FileChange:
    """This is a file that a patch writes or removes, or a folder of such files."""

    path: str  # a folder's ends in a slash
    role: FileRole
    is_removed: bool = False
    count: int = 1


@dataclass(frozen=True)
class Result:
    targets: tuple[TargetResult, ...]
    environment: Environment | None = None  # None when no worker was started
    head_sha: str | None = None
    patch_sha256: str | None = None  # None when there is no patch
    notes: tuple[str, ...] = ()  # things that the reader should know about the whole run
    retired: tuple[Retired, ...] = ()
    reproduce: str = ""
    engine_s: float = 0.0
    files: tuple[FileChange, ...] = ()
    gates_version: int = GATES_VERSION
    schema: int = SCHEMA

    @property
    def needs_regating(self) -> bool:
        """Tell whether its patch holds something that only older gates have passed."""
        return bool(self.improved) and self.gates_version < GATES_VERSION

    @property
    def improved(self) -> tuple[TargetResult, ...]:
        return tuple(target for target in self.targets if target.outcome == "improved")

    @property
    def comparisons(self) -> dict[str, BaseComparison]:
        return {target.name: target.comparison for target in self.targets if target.comparison}

    @property
    def is_too_slow(self) -> bool:
        """Tell whether a target is slower than `max-slowdown` allows."""
        return any(comparison.exceeds_limit for comparison in self.comparisons.values())

    def without_comparisons(self) -> "Result":
        return replace(self, targets=tuple(replace(it, comparison=None) for it in self.targets))

    @property
    def exit_code(self) -> int:
        """Return 1 if it is too slow, or else the lowest code among the targets that failed."""
        if self.is_too_slow:
            return 1
        return min((target.exit_code for target in self.targets if target.exit_code), default=0)

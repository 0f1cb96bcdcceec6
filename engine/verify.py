"""Puts a candidate from anywhere through the four gates, as two files in KernelBench form."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kernelopt.engine.core import protocol
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.measurements import Examination, Timings, Violation
from kernelopt.engine.core.types import (
    SCHEMA,
    Accuracy,
    CaseTiming,
    Environment,
    GateStatus,
    Host,
    Settings,
    Verdict,
)
from kernelopt.engine.gates import allowlist, correctness, model, static
from kernelopt.engine.gates.verdicts import failed, inconclusive
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import WorkerPool, fresh_seed, open_pool, target_capability
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search.confirm import Change, confirm, time_model

Conclusion = Literal["accepted", "rejected", "inconclusive", "unmeasured"]
EXIT_CODES: dict[Conclusion, int] = {
    "accepted": 0,
    "unmeasured": 0,
    "rejected": 1,
    "inconclusive": 3,
}
_CONCLUSIONS: dict[GateStatus, Conclusion] = {
    "passed": "accepted",
    "failed": "rejected",
    "inconclusive": "inconclusive",
    "not-run": "unmeasured",
}
READS_UNCHECKED = "without a GPU, reads out of bounds were not checked"


@dataclass(frozen=True)
class Submission:
    reference: Path
    candidate: Path
    train: bool = False


@dataclass(frozen=True)
class Verification:
    verdict: Conclusion
    gates: tuple[Verdict, ...]
    replaced_library_calls: tuple[str, ...] = ()
    cases: tuple[CaseTiming, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    environment: Environment | None = None
    schema: int = SCHEMA


def run(
    submission: Submission, settings: Settings, host: Host, progress: Callable[[str], None]
) -> Verification:
    clock = Clock(settings.budget_s, progress)
    folders = (submission.reference.parent, submission.candidate.parent)
    with (
        open_workspace(folders[0], host, clock, folders[1]) as workspace,
        open_pool(workspace) as pool,
    ):
        return Verifier(submission, pool, clock, settings).run()


class Verifier(Change):
    """A submitted candidate brings its own host code, so the runner also runs gates 3 and 4."""

    def __init__(
        self, submission: Submission, pool: WorkerPool, clock: Clock, settings: Settings
    ) -> None:
        super().__init__()
        self._submission, self._pool, self._clock = submission, pool, clock
        self._settings = settings
        self._loaded: protocol.LoadedReference | None = None
        self._trace = protocol.ExecutionTrace()
        self._defines_kernels = False

    def run(self) -> Verification:
        found, loaded = confirm(self, self._settings, self._clock, timeout_fails=True), self._loaded
        had = Counter(loaded.reference.library_calls if loaded and found.gates[0].passed else ())
        return Verification(
            verdict=_conclude(found.stopped_at),
            gates=found.gates,
            replaced_library_calls=(*(had - Counter(self._trace.library_calls)).elements(),),
            cases=found.cases,
            accuracy=found.accuracy,
            environment=loaded.environment if loaded else None,
        )

    def check_static(self) -> Verdict:
        candidate = self._submission.candidate
        if b"ModelNew" not in candidate.read_bytes():
            raise BadInput(f"{candidate.name} does not define ModelNew")
        loaded = self._load_reference()
        for tree in _parse_with_local_imports(
            candidate, candidate.parent, {self._submission.reference}
        ):
            allowlist.check_host_code(tree)
            self._defines_kernels |= bool(re.search(r"(@|\btriton\.)jit\b", ast.unparse(tree)))
        if loaded.too_large:
            return inconclusive("static", "size", f"there is no GPU, and {loaded.too_large}")
        if loaded.environment.gpu:
            self._pool.sanitizer.start()
        trace = self._trace = self._pool.runner.ask(protocol.LoadCandidate(str(candidate)))
        jobs = [launch.job for launch in trace.launches]
        if nested := [job.step.kernel for job in jobs if "<locals>" in job.step.kernel]:
            detail = f"{nested[0]} must be at the top level of its file to be inspected"
            return inconclusive("static", "compile", detail)
        static.check_submission(
            loaded.reference, trace, self._pool.compile(jobs, loaded.environment)
        )
        return static.passed(target_capability(loaded.environment))

    def _load_reference(self) -> protocol.LoadedReference:
        """Load the reference. Whatever goes wrong here is no fault of the candidate's."""
        request = protocol.LoadReference(str(self._submission.reference), self._submission.train)
        try:
            self._loaded = self._pool.runner.ask(request)
        except WorkerFailed as failure:
            error = BadInput if failure.kind == "input" else CouldNotRun
            raise error(f"the reference does not run: {failure}") from None
        except OutOfTime:
            raise CouldNotRun("the budget ran out before the reference had run") from None
        return self._loaded

    @property
    def has_gpu(self) -> bool:
        return bool(self._loaded and self._loaded.environment.gpu)

    def _examine(self, depth: Literal["kernel", "model"]) -> Examination:
        self.examinations.append(self._pool.runner.ask(protocol.ExamineModel(fresh_seed(), depth)))
        return self.examinations[-1]

    def check_correctness(self) -> Verdict:
        if error := self._trace.error:
            if not self.has_gpu and re.search(r"cuda|gpu|nvidia", error, re.IGNORECASE):
                return inconclusive("correctness", "error", f"it needs a GPU to run: {error}")
            return failed("correctness", "error", error)
        verdict = correctness.judge(self._examine("kernel"), generated=False)
        if not verdict.passed:
            return verdict
        if not self.has_gpu:
            return replace(verdict, reason=f"{verdict.reason}; {READS_UNCHECKED}")
        files = self._submission
        request = protocol.SanitizeSubmission(
            str(files.reference), str(files.candidate), files.train
        )
        return self._pool.sanitizer.confirm(verdict, request)

    def check_model(self) -> Verdict:
        if self._defines_kernels and not self._trace.launches:
            return failed("model", "launch", "it defines a Triton kernel, and never launches one")
        return model.judge(self._examine("model"))

    def time(self) -> Timings:
        timings = time_model(self._pool.runner)
        # Host code can count its calls, and stop working once the checks seem to be over.
        if (again := model.judge(self._examine("model"))).passed:
            return timings
        drift = Violation("drift", f"after being timed it is wrong ({again.reason})")
        return replace(timings, violation=drift)

    def restart(self) -> None:
        self._pool.runner.close()
        self._load_reference()
        self._pool.runner.ask(protocol.LoadCandidate(str(self._submission.candidate)))


def _parse_with_local_imports(file: Path, root: Path, seen: set[Path]) -> Iterator[ast.Module]:
    seen.add(file)
    tree = allowlist.parse(file.read_bytes())
    yield tree
    for module in sorted(allowlist.find_imported_modules(tree)):
        parts = module.split(".")
        # An absolute import starts at the root, and a relative one at any folder on the way.
        folders = [folder for folder in file.parents if folder.is_relative_to(root)]
        stems = [f.joinpath(*parts[: last + 1]) for f in folders for last in range(len(parts))]
        for path in (p for stem in stems for p in (stem.with_suffix(".py"), stem / "__init__.py")):
            if path.is_file() and path not in seen:
                yield from _parse_with_local_imports(path, root, seen)


def _conclude(stopped_at: Verdict | None) -> Conclusion:
    return _CONCLUSIONS[stopped_at.status if stopped_at else "passed"]

"""The four gates for a candidate from anywhere: two files in KernelBench form."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.measurements import Examination, Timings, Violation
from kernelopt.engine.core.protocol import (
    ExamineModel,
    ExecutionTrace,
    LoadCandidate,
    LoadedReference,
    LoadReference,
    SanitizeSubmission,
)
from kernelopt.engine.core.types import (
    GATES,
    SCHEMA,
    Accuracy,
    CaseTiming,
    Environment,
    Host,
    Settings,
    Verdict,
)
from kernelopt.engine.gates import allowlist, correctness, model, numeric, static
from kernelopt.engine.gates.verdicts import Refusal, failed, inconclusive
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import WorkerPool, fresh_seed, open_pool, target_capability
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search import confirm

Conclusion = Literal["accepted", "rejected", "inconclusive", "unmeasured"]
EXIT_CODES: dict[Conclusion, int] = {
    "accepted": 0,
    "unmeasured": 0,
    "rejected": 1,
    "inconclusive": 3,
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
        return Verifier(submission, pool, clock, settings.min_speedup).run()


class Verifier:
    def __init__(
        self, submission: Submission, pool: WorkerPool, clock: Clock, min_speedup: float
    ) -> None:
        self._submission, self._pool, self._clock = submission, pool, clock
        self._min_speedup = min_speedup
        self._pair: LoadedReference | None = None
        self._conduct = ExecutionTrace()
        self._defines_kernels = False
        self._examinations: list[Examination] = []
        self._cases: tuple[CaseTiming, ...] = ()

    def run(self) -> Verification:
        verdicts: list[Verdict] = []
        checks = (self._static, self._correctness, self._model, self._performance)
        for gate, check in zip(GATES, checks, strict=True):
            if verdicts and not verdicts[-1].passed:
                verdicts.append(confirm.not_reached(gate))
                continue
            self._clock.say(f"running the {gate} gate")
            try:
                verdicts.append(check())
            except Refusal as refusal:
                verdicts.append(refusal.verdict(gate))
            except WorkerFailed as failure:
                verdicts.append(confirm.casualty(gate, failure))
            except OutOfTime as error:
                verdicts.append(failed(gate, "timeout", str(error)))
        pair = self._pair
        had = Counter(pair.reference.library_calls if pair and verdicts[0].passed else ())
        return Verification(
            verdict=_conclude(verdicts),
            gates=tuple(verdicts),
            replaced_library_calls=(*(had - Counter(self._conduct.library_calls)).elements(),),
            cases=self._cases,
            accuracy=numeric.summarize_accuracy(self._examinations),
            environment=pair.environment if pair else None,
        )

    def _static(self) -> Verdict:
        candidate = self._submission.candidate
        if b"ModelNew" not in candidate.read_bytes():
            raise BadInput(f"{candidate.name} does not define ModelNew")
        pair = self._load_reference()
        for tree in _with_local_imports(candidate, candidate.parent, {self._submission.reference}):
            allowlist.check_host_code(tree)
            self._defines_kernels |= bool(re.search(r"(@|\btriton\.)jit\b", ast.unparse(tree)))
        if pair.too_large:
            return inconclusive("static", "size", f"there is no GPU, and {pair.too_large}")
        if pair.environment.gpu:
            self._pool.sanitizer.start()
        conduct = self._conduct = self._pool.runner.ask(LoadCandidate(str(candidate)))
        jobs = [launch.job for launch in conduct.launches]
        if nested := [job.step.kernel for job in jobs if "<locals>" in job.step.kernel]:
            detail = f"{nested[0]} must be at the top level of its file to be inspected"
            return inconclusive("static", "compile", detail)
        static.check_submission(pair.reference, conduct, self._pool.compile(jobs, pair.environment))
        return static.passed(target_capability(pair.environment))

    def _load_reference(self) -> LoadedReference:
        """Whatever goes wrong here is no fault of the candidate's."""
        request = LoadReference(str(self._submission.reference), self._submission.train)
        try:
            self._pair = self._pool.runner.ask(request)
        except WorkerFailed as failure:
            error = BadInput if failure.kind == "input" else CouldNotRun
            raise error(f"the reference does not run: {failure}") from None
        except OutOfTime:
            raise CouldNotRun("the budget ran out before the reference had run") from None
        return self._pair

    @property
    def _has_gpu(self) -> bool:
        return bool(self._pair and self._pair.environment.gpu)

    def _examine(self, depth: Literal["kernel", "model"]) -> Examination:
        self._examinations.append(self._pool.runner.ask(ExamineModel(fresh_seed(), depth)))
        return self._examinations[-1]

    def _correctness(self) -> Verdict:
        if error := self._conduct.error:
            if not self._has_gpu and re.search(r"cuda|gpu|nvidia", error, re.IGNORECASE):
                return inconclusive("correctness", "error", f"it needs a GPU to run: {error}")
            return failed("correctness", "error", error)
        verdict = correctness.judge(self._examine("kernel"), generated=False)
        if not verdict.passed:
            return verdict
        if not self._has_gpu:
            return replace(verdict, reason=f"{verdict.reason}; {READS_UNCHECKED}")
        files = self._submission
        request = SanitizeSubmission(str(files.reference), str(files.candidate), files.train)
        return self._pool.sanitizer.confirm(verdict, request)

    def _model(self) -> Verdict:
        if self._defines_kernels and not self._conduct.launches:
            return failed("model", "launch", "it defines a Triton kernel, and never launches one")
        return model.judge(self._examine("model"))

    def _performance(self) -> Verdict:
        if not self._has_gpu:
            return confirm.NO_GPU
        least = self._min_speedup
        verdict, self._cases = confirm.measure(self._time, self._restart, self._clock, least)
        return verdict

    def _time(self) -> Timings:
        timings = confirm.time_undisturbed(self._pool.runner)
        # Host code can count its calls, and stop working once the checks seem to be over.
        if (again := model.judge(self._examine("model"))).passed:
            return timings
        drift = Violation("drift", f"after being timed it is wrong ({again.reason})")
        return replace(timings, violation=drift)

    def _restart(self) -> None:
        self._pool.runner.close()
        self._load_reference()
        self._pool.runner.ask(LoadCandidate(str(self._submission.candidate)))


def _with_local_imports(file: Path, root: Path, seen: set[Path]) -> Iterator[ast.Module]:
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
                yield from _with_local_imports(path, root, seen)


def _conclude(verdicts: list[Verdict]) -> Conclusion:
    statuses = {verdict.status for verdict in verdicts}
    if "failed" in statuses:
        return "rejected"
    if "inconclusive" in statuses:
        return "inconclusive"
    return "unmeasured" if "not-run" in statuses else "accepted"

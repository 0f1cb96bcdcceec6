"""The evaluator takes candidates through gates 1 and 2, and journals each trial."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Binary, Screening
from kernelopt.engine.core.protocol import KernelJob, Request
from kernelopt.engine.core.types import GateName, Verdict
from kernelopt.engine.gates import correctness, numeric
from kernelopt.engine.gates.verdicts import Refusal, failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S, fresh_seed
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.site import C, S, Site, Winner
from kernelopt.engine.store.journal import Trial, TrialStage

log = logging.getLogger(__name__)

SCREEN_TIMEOUT_S = 20.0
EXAMINE_TIMEOUT_S = 120.0
MAX_SPILLED_BYTES = 256
MAX_SLOWDOWN = 1.02  # over the baseline, at one of a site's smaller sizes

Reply = TypeVar("Reply")


class Evaluator:
    """An evaluator measures one target's candidates. What its journal settles is not run again.

    All of the search's timings come from `screen`. They only rank: gate 4 decides what is faster.
    """

    def __init__(self, context: SearchContext) -> None:
        self.context, self._pool = context, context.pool
        earlier = context.journal.trials_of(context.target.name, context.environment.machine)
        self.trials = {key: trial for key, trial in earlier.items() if not trial.ran_out_of_memory}
        self._resumed = {*self.trials}  # older gates may have judged these
        self._baseline_binaries: dict[str, Sequence[Binary]] = {}
        self._binaries: dict[str, Binary] = {}  # by the digest of a job that holds its source
        self._replies: dict[str, Any] = {}

    def baseline_ms(self, site: Site[C]) -> float | None:
        """Return the time of the code as it stands, measured as the candidates' times are.

        Twins share one timing, or its noise could outweigh the difference of their candidates.
        """
        key = site.trial_key(site.baseline, "screen")
        known = (self.trials.get((each, key, "screen")) for each in (site.id, *site.twins))
        if trial := next(filter(None, known), None):
            return _add_launch_time(site, site.baseline, trial).time_ms
        time_ms = self._pool.runner.ask(site.screen_request(site.baseline, None)).time_ms
        return self._record(site, site.baseline, "screen", time_ms=time_ms).time_ms

    def screen(
        self,
        site: Site[C],
        candidates: Sequence[C],
        time_left_s: Callable[[], float] = lambda: math.inf,
        *,
        refuses_spills: bool = False,
    ) -> list[tuple[C, Trial]]:
        """Run gate 1, compare the outputs cheaply, and time each candidate that is left.

        Candidates for which there is no time are missing from the answer.
        """
        trials, admitted = self._admit(site, candidates)
        if not admitted or time_left_s() <= 0:
            return trials
        compiled = self._compile_with_baseline(site, [jobs for _, jobs in admitted], time_left_s())
        baseline = self._baseline_binaries[site.id]
        with self._pool.runner.keep_gpu_lock():
            for (candidate, _), built in zip(admitted, compiled, strict=True):
                if time_left_s() <= 0:
                    break
                if refuses_spills and self.context.has_gpu and (spill := check_spills(built)):
                    trial = self._record(site, candidate, "screen", verdict=spill)
                else:
                    trial = self.screen_compiled(site, candidate, built, baseline)
                trials.append((candidate, trial))
        return trials

    def _admit(
        self, site: Site[C], candidates: Sequence[C]
    ) -> tuple[list[tuple[C, Trial]], list[tuple[C, Sequence[KernelJob]]]]:
        """Return the trials that need no compile, and the jobs of the other candidates."""
        trials, admitted = [], []
        for candidate in candidates:
            if trial := self.recall(site, candidate, "screen"):
                trials.append((candidate, trial))
                continue
            try:
                site.check(candidate)
                admitted.append((candidate, site.compile_jobs(candidate)))
            except Refusal as refusal:
                verdict = refusal.verdict("static")
                trials.append((candidate, self._record(site, candidate, "screen", verdict=verdict)))
        return trials, admitted

    def compile_ahead(
        self, batches: Mapping[S, Sequence[C]], seconds: float, *, drop_stragglers: bool = True
    ) -> None:
        """Compile several sites' batches side by side, so that `screen` finds them built."""
        groups = []
        for site, candidates in batches.items():
            if admitted := [jobs for _, jobs in self._admit(site, candidates)[1]]:
                groups += [*admitted, self._list_own_jobs(site)]
        self.compile(groups, seconds, drop_stragglers=drop_stragglers)

    def compile_references(self, sites: Sequence[S], seconds: float) -> None:
        """Compile gate 2's float64 kernels side by side. The runner would take them singly."""
        groups = [site.reference_jobs() for site in sites]
        with ignoring("compiling the float64 kernels ahead", WorkerFailed):
            self.compile(groups, seconds, drop_stragglers=False)

    def _list_own_jobs(self, site: Site[C]) -> list[KernelJob]:
        own = () if site.id in self._baseline_binaries else site.compile_jobs(site.baseline)
        return [replace(job, is_baseline=True) for job in own]

    def _compile_with_baseline(
        self, site: Site[C], groups: Sequence[Sequence[KernelJob]], seconds: float
    ) -> list[list[Binary]]:
        """Compile the groups. A site's own kernels, for gate 1, compile beside its first ones."""
        own = self._list_own_jobs(site)
        groups = [*groups, own]
        *compiled, baseline = self.compile(groups, seconds, drop_stragglers=site.drops_stragglers)
        if any(binary.error for binary in baseline):  # the site's time may have been too short
            baseline = [*self._pool.compile(own, self.context.environment)]
        self._baseline_binaries.setdefault(site.id, baseline)
        return compiled

    def compile(
        self, groups: Sequence[Sequence[KernelJob]], seconds: float, *, drop_stragglers: bool = True
    ) -> list[list[Binary]]:
        """Compile each group of jobs. All compile side by side, and equal jobs only once."""
        keyed = [[(codec.digest(job), job) for job in jobs] for jobs in groups]
        new = {key: job for jobs in keyed for key, job in jobs if key not in self._binaries}
        timeout_s, environment = min(COMPILE_TIMEOUT_S, max(seconds, 5.0)), self.context.environment
        built = self._pool.compile(
            [*new.values()], environment, timeout_s, drop_stragglers=drop_stragglers
        )
        binaries = dict(zip(new, built, strict=True))
        self._binaries |= {key: it for key, it in binaries.items() if not new[key].path}
        return [[binaries.get(key) or self._binaries[key] for key, _ in jobs] for jobs in keyed]

    def screen_compiled(
        self,
        site: Site[C],
        candidate: C,
        built: Sequence[Binary],
        baseline: Sequence[Binary],
        request: Request[Screening] | None = None,
    ) -> Trial:
        """Finish screening a compiled candidate. A `request` stands in for the site's own."""
        if trial := self.recall(site, candidate, "screen"):
            return trial
        try:
            site.check_binaries(candidate, built, baseline)
        except Refusal as refusal:
            return self._record(site, candidate, "screen", verdict=refusal.verdict("static"))
        earlier = [trial for trial in self.trials.values() if trial.region == site.id]
        binary = site.binary_key(candidate, built)
        if twin := next((trial for trial in earlier if binary and trial.binary == binary), None):
            verdict, time_ms = twin.verdict, twin.time_ms
        else:
            times = [trial.time_ms for trial in earlier if trial.time_ms]
            # Milliseconds count as seconds here, which allows a thousand times the site's time.
            timeout_s = SCREEN_TIMEOUT_S + (site.time_ms or next(iter(times), 0.0))
            timeout_s += site.compile_timeout_s
            try:
                request = request or site.screen_request(candidate, min(times, default=None))
                screening = self._pool.runner.ask(request, timeout_s)
                verdict = correctness.screen(screening, is_coarse=site.is_coarse)
                time_ms = None if verdict else screening.time_ms
            except WorkerFailed as failure:
                verdict, time_ms = judge_failure("correctness", failure), None
        found = {"verdict": verdict, "time_ms": time_ms, "binary": binary}
        return self._record(site, candidate, "screen", **found)

    def examine(self, site: Site[C], candidate: C) -> Trial:
        """Run gate 2 on a candidate that came through the screen."""
        try:
            request = site.examine_request(candidate, fresh_seed())  # the trial's key may need it
            if trial := self.recall(site, candidate, "gates"):
                return trial
            if refusal := self._repeat_gate_1(site, candidate):
                return self._record(site, candidate, "gates", verdict=refusal)
            examination = self._pool.runner.ask(request, EXAMINE_TIMEOUT_S + site.compile_timeout_s)
        except WorkerFailed as failure:
            verdict = judge_failure("correctness", failure)
            return self._record(site, candidate, "gates", verdict=verdict)
        verdict = correctness.judge(examination, generated=site.is_generated)
        if verdict.passed and self.context.has_gpu and site.needs_sanitizer(candidate):
            verdict = self._pool.sanitizer.confirm(verdict, site.bare_request(candidate))
        accuracy = numeric.summarize_accuracy([examination])
        return self._record(site, candidate, "gates", verdict=verdict, accuracy=accuracy)

    def _repeat_gate_1(self, site: Site[C], candidate: C) -> Verdict | None:
        """Return today's refusal of a candidate that an earlier try screened, if there is one."""
        if (site.id, site.trial_key(candidate, "screen"), "screen") not in self._resumed:
            return None
        try:
            site.check(candidate)
            [built] = self._compile_with_baseline(site, [site.compile_jobs(candidate)], math.inf)
            site.check_binaries(candidate, built, self._baseline_binaries[site.id])
        except Refusal as refusal:
            return refusal.verdict("static")
        return None

    def prove(self, site: S, candidate: C) -> Winner[S, C] | None:
        """Return the candidate as a winner, unless it fails gate 1 or 2 at any size.

        It also serves the site's smaller sizes, down to the first at which it is slower.
        """
        [(_, screened)] = self.screen(site, [candidate])
        if screened.verdict or not (examined := self.examine(site, candidate)).passed:
            return None
        below = []
        for smaller in site.smaller(candidate):
            [(_, trial)] = self.screen(smaller, [candidate])
            if trial.verdict:
                return None
            if (trial.time_ms or 0.0) > MAX_SLOWDOWN * (self.baseline_ms(smaller) or 0.0):
                break
            if not self.examine(smaller, candidate).passed:
                return None
            below.append(smaller)
        times = self.baseline_ms(site) or 0.0, screened.time_ms or 0.0
        return Winner(site, candidate, examined, *times, tuple(below))

    def ask_once(self, request: Request[Reply], timeout_s: float, may_ask: bool) -> Reply | None:
        """Return the reply to a request that serves all sites, or None if there is none."""
        key = codec.digest([type(request).__name__, request])
        if may_ask and key not in self._replies:
            self._replies[key] = None
            log.debug("asking for %s. The search goes on without it if that fails.", request)
            with ignoring(type(request).__name__, WorkerFailed):
                self._replies[key] = self._pool.runner.ask(request, timeout_s)
        return self._replies.get(key)

    def recall(self, site: Site[C], candidate: C, stage: TrialStage) -> Trial | None:
        trial = self.trials.get((site.id, site.trial_key(candidate, stage), stage))
        return trial and _add_launch_time(site, candidate, trial)

    def _record(self, site: Site[C], candidate: C, stage: TrialStage, **found: Any) -> Trial:
        key, origin = site.trial_key(candidate, stage), candidate.recipe.proposer
        named = self.context.target.name, site.id, key, stage, origin, candidate.description
        trial = Trial(*named, machine=self.context.environment.machine, **found)
        self.trials[site.id, key, stage] = trial
        self.context.journal.append(trial)
        if verdict := trial.verdict:
            outcome = f"{verdict.name} gate {verdict.status}: {verdict.reason}"
        else:
            timed = f", and took {trial.time_ms:.4g} ms" if trial.time_ms else ""
            outcome = f"passed gate 1 and the screen{timed}"
        rule = "/".join(filter(None, (origin, candidate.recipe.rule)))
        log.debug("%s on %s (%s): %s", rule, site.name, candidate.description, outcome)
        return _add_launch_time(site, candidate, trial)


def _add_launch_time(site: Site[C], candidate: C, trial: Trial) -> Trial:
    """The journal keeps the GPU's time alone, since a resumed run may have another host."""
    if not trial.time_ms:
        return trial
    return replace(trial, time_ms=trial.time_ms + site.estimate_launch_ms(candidate))


def check_spills(binaries: Sequence[Binary]) -> Verdict | None:
    """Refuse a kernel that spills so many registers that timing it would waste the GPU."""
    for binary in binaries:
        if binary.resources and binary.resources.stack_bytes > MAX_SPILLED_BYTES:
            detail = f"{binary.kernel} spills {binary.resources.stack_bytes} bytes for each thread"
            return failed("static", "spills", detail)
    return None


def judge_failure(gate: GateName, failure: WorkerFailed) -> Verdict:
    """Fail a gate in which a worker raised, timed out or crashed. None of those is a pass."""
    return failed(gate, "error" if failure.kind == "input" else failure.kind, str(failure))

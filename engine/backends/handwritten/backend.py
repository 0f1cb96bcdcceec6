"""The backend for a hand-written kernel: it reads recorded launches, and edits the user's file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelopt.engine.backends.base import Backend, Stop
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.backends.handwritten.helion import search
from kernelopt.engine.backends.handwritten.helion.site import HelionSite
from kernelopt.engine.backends.handwritten.helion.text import HelionSubject
from kernelopt.engine.backends.handwritten.rows import plan
from kernelopt.engine.backends.handwritten.rows.search import Widened
from kernelopt.engine.backends.handwritten.site import CaseSite, CaseSubject, CaseWinner
from kernelopt.engine.backends.handwritten.staged import StagedEdits
from kernelopt.engine.backends.handwritten.triton import propose
from kernelopt.engine.backends.handwritten.triton.site import TritonSite
from kernelopt.engine.backends.handwritten.triton.text import TritonSubject
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.edit_protocol import HasPackage
from kernelopt.engine.core.recording import INSTALL_HELION, TOY_BYTES, Case, Edit
from kernelopt.engine.core.types import Kind, RegionSummary, Replacement, TargetResult
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.report.summary import pluralize
from kernelopt.engine.search.tuner import Proposer
from kernelopt.engine.store.journal import Trial

MAX_CASES = 8  # the largest are tuned
MIN_OF_THE_LARGEST = 0.3  # a smaller case is not worth a share of the agents' tokens
CONFIRM_BASE_S, CONFIRM_CASE_S = 15.0, 3.0
RANGES_S = 15.0  # more is used if the search leaves it
MIN_CONFIRM_SHARE = 0.2  # nothing tells beforehand how long a kernel takes to import and warm up


@dataclass(frozen=True)
class Language:
    site: type[CaseSite]
    proposers: Sequence[Proposer[Any, Edit]]  # for that kind of site
    subject: type[CaseSubject]


LANGUAGES: dict[Kind, Language] = {
    "triton": Language(TritonSite, propose.PROPOSERS, TritonSubject),
    "helion": Language(HelionSite, (search.propose,), HelionSubject),
}


@dataclass
class HandwrittenBackend(Backend[CaseSite, Edit]):
    """All of a run's kernels share the workers of `commands`, but for the confirmer."""

    commands: Commands
    findings: Sequence[Finding] = ()  # on the edits that the checkout had

    def capture(self) -> Sequence[CaseSite]:
        pool, left_out = self.commands.pool, self.coverage.left_out
        if self.target.kind == "helion" and not pool.runner.ask(HasPackage("helion")):
            raise Stop("skipped", "input", INSTALL_HELION)
        self._recorded = self._find_cases()
        self.open_search(pool, self.commands.environment)
        retired = [each for each in self.findings if each.is_removable]
        site = LANGUAGES[self.target.kind].site
        cases = {case.id: case for case in self._recorded}.values()
        for case in sorted(cases, key=lambda case: -case.call.nbytes):
            if obstacle := self._find_obstacle(case) or self._find_current_edit(case):
                left_out.append(obstacle)
            elif len(self.sites) < MAX_CASES:
                self.sites[case.id] = site(case, self.evaluator.context, self.checkout, retired)
            else:
                left_out.append(f"only its {MAX_CASES} largest shapes are searched")
        if not self.sites:
            raise Stop("skipped", "no-sites", left_out[0])
        return [*self.sites.values()]

    def proposers(self, site: CaseSite) -> Sequence[Proposer[CaseSite, Edit]]:
        return LANGUAGES[self.target.kind].proposers

    def choose_for_agents(self, winners: Sequence[CaseWinner]) -> Sequence[CaseSite]:
        largest = max((site.case.call.nbytes for site in self._tuned), default=0)
        return [it for it in self._tuned if it.case.call.nbytes >= MIN_OF_THE_LARGEST * largest]

    def subject(self, site: CaseSite, winners: Sequence[CaseWinner]) -> CaseSubject:
        return LANGUAGES[self.target.kind].subject(site, self.evaluator, winners)

    def estimate_confirm_s(self) -> float:
        return self._estimate_gates_s() + (RANGES_S if self.evaluator.context.has_gpu else 0.0)

    def select(self, winners: Sequence[CaseWinner]) -> Sequence[CaseWinner]:
        """Find each winner's range of rows, which takes a GPU to time. One may take in others."""
        self._widened = {winner.site: Widened(winner.candidate) for winner in winners}
        if winners and self.evaluator.context.has_gpu:
            spare_s = self.workspace.clock.left_s - self._estimate_gates_s()
            self._widened = plan.widen_all(winners, self._tuned, spare_s)
        return [winner for winner in winners if winner.site in self._widened]

    def stage(self, winners: Sequence[CaseWinner]) -> StagedEdits:
        tuned = [site.case for site in self._tuned]
        replayable = [case for case in self._recorded if not self._find_obstacle(case)]
        return StagedEdits(self.evaluator, self.checkout, winners, self._widened, tuned, replayable)

    def add_details(self, result: TargetResult, screened: Sequence[Trial]) -> TargetResult:
        if not (sites := self._tuned):
            return result
        cases = "; ".join(dict.fromkeys(str(site.case) for site in sites))
        inputs = f"recorded from {self._command_list}: {cases}"
        if left_out := self.coverage.left_out:
            inputs += f". Other calls were left out: {left_out[0]}"
        elif len(sites) < len(self.sites):
            inputs += ". Other calls were left out: the budget did not reach its smaller shapes"
        tried = Counter(trial.region for trial in screened)
        regions = tuple(
            RegionSummary(it.id, it.kernels, 1, self._baseline_ms(it), None, tried[it.id])
            for it in sites
        )
        notes = dict.fromkeys(note for site in sites for note in site.notes)
        reason = "; ".join([result.reason, *notes])
        return replace(result, reason=reason, regions=regions, inputs=inputs)

    def describe(self, winner: CaseWinner) -> Replacement:
        rows = self._widened[winner.site].edit.rows
        return Replacement(
            region=winner.site.id,
            kernels=winner.site.kernels,
            file=winner.site.case.call.path,
            proposer=winner.candidate.proposer,
            description=winner.candidate.description,
            occurrences=1,
            baseline_ms=winner.baseline_ms,
            optimized_ms=winner.time_ms,
            recipe=winner.candidate.recipe,
            rows=(rows.low, rows.high) if rows else None,
        )

    def name_winners(self, winners: Sequence[CaseWinner]) -> str:
        edits = pluralize(len(winners), "edit")
        what = "; ".join(dict.fromkeys(winner.candidate.description for winner in winners))
        return edits if self.evaluator.context.has_gpu else f"{edits} ({what})"  # it gets no patch

    @property
    def _tuned(self) -> list[CaseSite]:
        tried = {trial.region for trial in self.evaluator.trials.values()}
        return [site for site in self.sites.values() if site.id in tried]

    @property
    def _command_list(self) -> str:
        return " or ".join(f"`{command}`" for command in self.target.commands)

    def _estimate_gates_s(self) -> float:
        needed_s = CONFIRM_BASE_S + CONFIRM_CASE_S * len(self.sites)
        return max(needed_s, MIN_CONFIRM_SHARE * self.workspace.clock.left_s)

    def _baseline_ms(self, site: CaseSite) -> float | None:
        trial = self.evaluator.recall(site, site.baseline, "screen")
        return trial.time_ms if trial else None

    def _find_cases(self) -> list[Case]:
        """Return the kernel's recorded launches, those with obstacles first."""
        target, cases, failures = self.target, [], {}
        wanted = (target.kind, target.path, target.symbol)
        for command in target.commands:
            try:
                calls = self.commands.recording(command).calls
            except (WorkerFailed, OutOfTime) as error:
                failures[command] = error
                continue
            found = (Case(call, launch) for call in calls for launch in call.launches)
            cases += [c for c in found if (c.launch.kind, c.launch.path, c.launch.kernel) == wanted]
        if cases:  # a failed command matters only if no other one runs the kernel
            return sorted(cases, key=lambda case: not (case.call.obstacle or case.launch.obstacle))
        for command, failure in failures.items():
            if self.commands.is_to_blame(command, target):
                raise failure
        reason = (
            f"nothing launched it in {self._command_list}. Have a command call it at realistic "
            "sizes, or add one that does to .github/kernelopt.yml:\n"
            "targets:\n  - command: python benchmarks/bench.py"
        )
        reason += "".join(f"\n# `{command}` failed before it imported it" for command in failures)
        raise Stop("skipped", "no-sites", reason)

    def _find_obstacle(self, case: Case) -> str | None:
        if obstacle := case.call.obstacle or case.launch.obstacle:
            return obstacle
        if self.evaluator.context.has_gpu and case.call.nbytes < TOY_BYTES:
            return (
                f"it was not exercised at a realistic size, only as {case}. Have a command call it "
                f"with the shapes of production, on {TOY_BYTES >> 20} MiB of tensors or more"
            )
        obstacle = self.checkout.find_edit_obstacle(case.call.path)
        return obstacle and f"{case.call.path} cannot be edited ({obstacle})"

    def _find_current_edit(self, case: Case) -> str | None:
        for guard in (each.guard for each in self.findings if not each.is_removable):
            if guard.gpu == self.evaluator.context.environment.gpu and guard.is_for(case):
                return (
                    "kernelopt has tuned this launch already, and the edit is current. To have it "
                    f"searched again, take `{guard.flag}` out of {guard.function}"
                )
        return None

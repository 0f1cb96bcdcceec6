"""One hand-written kernel, from its recorded launches to a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from kernelopt.engine.agents.team import Team
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.confirm import Confirmer
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.backends.handwritten.kinds import ADAPTERS
from kernelopt.engine.backends.handwritten.study import Desk, KernelStudy, KernelWinner
from kernelopt.engine.backends.handwritten.subject import improve
from kernelopt.engine.backends.handwritten.summary import KernelSummary
from kernelopt.engine.backends.inductor.optimise import Optimised, attempt
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.edit_protocol import HasPackage, Replay, Reproduce
from kernelopt.engine.core.recording import INSTALL_HELION, TOY_BYTES, Case, Edit
from kernelopt.engine.core.types import Environment, Settings, Target, TargetResult
from kernelopt.engine.gates import static
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import target_capability
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import Patch
from kernelopt.engine.store.tuning_cache import CachedWinner

MOST_CASES = 8  # the largest are searched
LEAST_CASE_S = 10.0
SEARCH_SHARE = 0.6  # of the time that is left; the gates get the rest


class KernelOptimiser:
    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        journal: Journal,
        checkout: Checkout,
        target: Target,
        commands: Commands,
        findings: Sequence[Finding] = (),  # on the edits that the checkout had
    ) -> None:
        self._findings = findings
        self._workspace, self._settings, self._journal = workspace, settings, journal
        self._checkout, self._target, self._commands = checkout, target, commands
        self._clock = workspace.clock
        self._environment: Environment | None = None
        self._summary = KernelSummary(target)
        self._team = Team(settings, journal, target.name)

    def run(self) -> Optimised:
        result = attempt(self._optimise, self._summary, self._team, self._clock)
        return Optimised(result, self._checkout, self._environment)

    def _optimise(self) -> TargetResult:
        target, summary, pool = self._target, self._summary, self._commands.pool
        if target.kind == "helion" and not pool.runner.ask(HasPackage("helion")):
            return summary.result("skipped", INSTALL_HELION)
        if not (recorded := self._recorded()):
            return summary.never_ran()
        environment = self._environment = self._commands.environment
        summary.has_gpu = environment.gpu is not None
        shared = (self._workspace, pool, self._journal, self._settings, environment)
        retired = tuple(each for each in self._findings if each.is_removable)
        desk = Desk(*shared, target, ADAPTERS[target.kind], retired)
        cases = [*{case.id: case for case in recorded}.values()]
        cases.sort(key=lambda case: -case.call.nbytes)
        search = partial(self._search, desk, cases)
        winners = improve(self._team, desk, summary, cases, self._source, search)
        if not summary.studies:
            return summary.nothing_searchable()
        return self._team.confirmed(winners, partial(self._confirm, desk, recorded))

    def _confirm(
        self, desk: Desk, recorded: Sequence[Case], winners: list[KernelWinner]
    ) -> TargetResult:
        summary, pool, environment = self._summary, desk.pool, desk.environment
        if not winners:
            return summary.without_winners()
        patched = self._checkout.patched(self._patch(desk, winners))
        try:
            cases = [study.case for study in summary.studies]
            replayable = [case for case in recorded if not self._obstacle(case)]
            confirmation = Confirmer(desk, self._checkout, patched).run(winners, cases, replayable)
        finally:
            pool.confirmer.close()  # the next kernel gets a fresh one
        first_gate = static.passed(target_capability(environment))
        result = summary.with_winners(winners, first_gate, confirmation)
        if not any(gate.status == "failed" for gate in result.gates):
            self._remember(desk, winners)
        if result.outcome == "improved":
            self._checkout = patched
        return result

    def _remember(self, desk: Desk, winners: Sequence[KernelWinner]) -> None:
        studies = {study.case.id: study for study in self._summary.studies}
        for case, edit in ((winner.case.id, winner.edit) for winner in winners):
            topic, payload = desk.adapter.memento(studies[case], edit)
            winner = CachedWinner(case, payload, edit.proposer, edit.description)
            self._workspace.tuning_cache.add_winner(topic, winner)

    def _recorded(self) -> list[Case]:
        """Those with obstacles first. A failed command matters only if no other runs the kernel."""
        target, cases, failures = self._target, [], []
        wanted = (target.kind, target.path, target.symbol)
        for command in target.commands:
            try:
                calls = self._commands.recording(command).calls
            except (WorkerFailed, OutOfTime) as error:
                failures.append(error)
                continue
            for call in calls:
                for launch in call.launches:
                    if (launch.kind, launch.path, launch.kernel) == wanted:
                        cases.append(Case(call, launch))
        if failures and not cases:
            raise failures[0]
        return sorted(cases, key=lambda case: not (case.call.obstacle or case.launch.obstacle))

    def _search(self, desk: Desk, recorded: Sequence[Case], share: float) -> list[KernelWinner]:
        clock, summary, winners = self._clock, self._summary, []
        searchable = []
        for case in recorded:
            if obstacle := self._obstacle(case) or self._covered(desk, case):
                summary.left_out.append(obstacle)
            else:
                searchable.append(case)
        if searchable[MOST_CASES:]:
            summary.left_out.append(f"only its {MOST_CASES} largest shapes are searched")
        deadline_s = clock.left_s * (1 - share * SEARCH_SHARE)
        for index, case in enumerate(cases := searchable[:MOST_CASES]):
            if summary.studies and clock.left_s <= deadline_s:
                summary.left_out.append("the budget did not reach its smaller shapes")
                break
            desk.pool.confirmer.start()
            if summary.has_gpu:
                desk.pool.sanitizer.start()
            clock.say(f"searching {case.launch.kernel} in {case} ({index + 1}/{len(cases)})")
            if departure := self._departure(desk, case):
                summary.left_out.append(f"{case.call.function} cannot be replayed: {departure}")
                continue
            seconds = max(LEAST_CASE_S, (clock.left_s - deadline_s) / (len(cases) - index))
            study = KernelStudy(desk, case, self._source(case.call.path), seconds)
            summary.studies.append(study)
            study.run()
            if winner := study.winner():
                winners.append(winner)
        return winners

    def _obstacle(self, case: Case) -> str | None:
        if obstacle := case.call.obstacle or case.launch.obstacle:
            return obstacle
        if self._summary.has_gpu and case.call.nbytes < TOY_BYTES:
            return (
                f"it was not exercised at a realistic size, only as {case}. Have a command call it "
                f"with the shapes of production, on {TOY_BYTES >> 20} MiB of tensors or more"
            )
        if obstacle := self._checkout.find_edit_obstacle(case.call.path):
            return f"{case.call.path} cannot be edited ({obstacle})"
        return None

    def _covered(self, desk: Desk, case: Case) -> str | None:
        for guard in (each.guard for each in self._findings if not each.is_removable):
            if guard.gpu == desk.environment.gpu and guard.is_for(case):
                return (
                    "kernelopt has tuned this launch already, and the edit is current. To have it "
                    f"searched again, take `{guard.flag}` out of {guard.function}"
                )
        return None

    def _departure(self, desk: Desk, case: Case) -> str | None:
        source = self._source(case.call.path)
        replay = Replay(str(self._workspace.root), case.call, case.launch.kind, source, source)
        try:
            return desk.pool.runner.ask(Reproduce(replay))
        except WorkerFailed as failure:
            if failure.kind != "input":
                raise
            return str(failure)

    def _source(self, path: str) -> str:
        return (self._checkout.read(path) or b"").decode()

    def _patch(self, desk: Desk, winners: Sequence[KernelWinner]) -> Patch:
        by_file: dict[str, dict[Case, Edit]] = defaultdict(dict)
        for winner in winners:
            by_file[winner.case.call.path][winner.case] = winner.edit
        patch = {}
        for path, edits in by_file.items():
            before, call = self._source(path), next(iter(edits)).call
            after = desk.adapter.render(before, edits, desk.environment)
            patch[path] = desk.stamp(self._checkout, call, before, after).encode()
        return patch

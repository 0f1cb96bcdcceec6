"""The agents on a hand-written kernel, of either kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kernelopt.engine.agents.subject import SCREEN_SHARE, Launch, Task, launches_of
from kernelopt.engine.agents.team import Team, Winners
from kernelopt.engine.backends.handwritten.helion import text as helion_text
from kernelopt.engine.backends.handwritten.study import ORIGINAL, Desk, KernelStudy, KernelWinner
from kernelopt.engine.backends.handwritten.summary import KernelSummary
from kernelopt.engine.backends.handwritten.triton import text as triton_text
from kernelopt.engine.core.edit_protocol import SanitizeEdit
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import Kind, Verdict
from kernelopt.engine.processes import ncu
from kernelopt.engine.store.journal import Trial

AGENTS_SHARE = 0.65  # of the time that is left; gates 3 and 4 get the rest
LEAST_OF_THE_LARGEST = 0.3  # a smaller case is not worth a share of tokens


class Form(Protocol):
    """How the edits of one kind of kernel are written as text."""

    def task(self, study: KernelStudy, start: Edit | None) -> Task:
        """Without its times."""

    def read(self, study: KernelStudy, code: str, description: str) -> Edit:
        """Raises `Refusal`."""


FORMS: dict[Kind, Form] = {"triton": triton_text, "helion": helion_text}


@dataclass(frozen=True)
class Start:
    winners: tuple[KernelWinner, ...]
    notes: dict[str, tuple[str, ...]]  # for each case that was searched, the largest first
    left_out: tuple[str, ...]


def improve(
    team: Team,
    desk: Desk,
    summary: KernelSummary,
    cases: Sequence[Case],
    source_of: Callable[[str], str],
    search: Callable[[float], Sequence[KernelWinner]],
) -> Winners[KernelWinner]:
    """What `search` finds in its share of the time, and the agents after it. Raises `Paused`."""

    def begin(share: float) -> Start:
        winners = tuple(search(share))
        notes = {study.case.id: tuple(study.notes) for study in summary.studies}
        return Start(winners, notes, tuple(summary.left_out))

    if not desk.settings.llm:
        return Winners(list(search(1.0)), [])
    start, clock = team.start(desk.environment, Start, begin), desk.workspace.clock
    if not summary.studies:
        _restore(desk, summary, start, {case.id: case for case in cases}, source_of)
    studies = {study.case.id: study for study in summary.studies}
    before = {
        winner.case.id: again
        for winner in start.winners
        if winner.case.id in studies
        and (again := _winner(studies[winner.case.id], winner.edit, winner.time_ms))
    }
    least = LEAST_OF_THE_LARGEST * max((s.case.call.nbytes for s in summary.studies), default=0)
    subjects = {
        name: CaseSubject(study, before.get(name))
        for name, study in studies.items()
        if study.case.call.nbytes >= least
    }
    with clock.limit(AGENTS_SHARE * clock.left_s):
        found = team.search(desk.workspace, desk.environment, [*subjects.values()])
    best = dict(before)
    for name, each in found.items():
        edit = subjects[name].build(each.code, each.description)
        winner = _winner(studies[name], edit, each.time_ms or 0.0)
        if winner and winner.baseline_ms >= desk.settings.min_speedup * winner.time_ms:
            best[name] = winner
    return Winners([*best.values()], [*before.values()])


def _restore(
    desk: Desk,
    summary: KernelSummary,
    start: Start,
    cases: Mapping[str, Case],
    source_of: Callable[[str], str],
) -> None:
    """As the search before a pause left it."""
    summary.left_out[:] = start.left_out
    for case in (cases[name] for name in start.notes if name in cases):
        study = KernelStudy(desk, case, source_of(case.call.path), 0.0)
        study.notes += start.notes[case.id]
        for (region, key, stage), trial in desk.journal.trials_of(desk.target.name).items():
            if region == case.id and trial.proposer != ORIGINAL.proposer:
                study.trials[key, stage] = trial
        summary.studies.append(study)


def _winner(study: KernelStudy, edit: Edit, time_ms: float) -> KernelWinner | None:
    """Gate 2 is in the journal, unless another kernel's edit has changed the file since."""
    examined = study.examine(edit)
    if not (examined.verdict and examined.verdict.passed):
        return None
    return KernelWinner(study.case, edit, examined, study.baseline_ms or 0.0, time_ms)


class CaseSubject:
    def __init__(self, study: KernelStudy, start: KernelWinner | None) -> None:
        self._study = study
        self._start = start.edit if start else None
        self._start_ms = start.time_ms if start else None
        self._form = FORMS[study.case.launch.kind]
        self.id = study.case.id

    def task(self) -> Task:
        task = self._form.task(self._study, self._start)
        return replace(task, time_ms=self._start_ms or self._study.baseline_ms)

    def build(self, code: str, description: str) -> Edit:
        return self._form.read(self._study, code, description)

    def screen(self, candidates: Sequence[Edit]) -> list[Trial | None]:
        self._study.allow(SCREEN_SHARE * self._study.desk.workspace.clock.left_s)
        self._study.screen(candidates)
        return [self._study.trial(edit) for edit in candidates]

    def examine(self, candidate: Edit) -> Verdict:
        verdict = self._study.examine(candidate).verdict
        assert verdict
        return verdict

    def launches(self, candidate: Edit | None) -> list[Launch]:
        study, edit = self._study, candidate or self._start
        jobs = study.desk.adapter.jobs(study, edit)[: 1 if edit and edit.rewrite else None]
        jobs = [replace(job, wants_resources=True) for job in jobs]
        return launches_of(study.desk.pool.compile(jobs, study.environment), [None] * len(jobs))

    def counters(self, candidate: Edit | None) -> dict[str, dict[str, str]]:
        study, edit = self._study, candidate or self._start
        kernels = [job.step.kernel for job in study.desk.adapter.jobs(study, edit)]
        request = SanitizeEdit(study.replay(edit or ORIGINAL))
        return ncu.read_counters(study.desk.workspace, request, kernels)

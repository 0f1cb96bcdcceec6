"""Measures drafts, and journals what it tells the agents, so that a resumed run says the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.subject import Attempt, Counters, Draft, Subject
from kernelopt.engine.agents.tuning import Choice, Knobs
from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search.local_search import hill_climb
from kernelopt.engine.search.site import MIN_SPEEDUP
from kernelopt.engine.store.journal import Journal

T = TypeVar("T")

SAMPLES = 16
CLIMB_ROUNDS = 2
MAX_MESSAGE_LENGTH = 700


class NeedsWorkers(Exception):
    """The journal does not have this measurement, and there is no subject to make it on."""


class DraftEvaluator:
    """A draft evaluator measures the Executor's drafts, or answers from the journal."""

    def __init__(self, journal: Journal, target: str, id: str, subject: Subject | None) -> None:
        self._journal, self._target, self._id, self._subject = journal, target, id, subject

    def try_drafts(self, drafts: Sequence[Draft], best_ms: float | None) -> tuple[Attempt, ...]:
        """Tune and time the drafts. At most one of them comes back verified."""
        key = ["attempts", [draft.code for draft in drafts], best_ms]
        return self._once(key, tuple[Attempt, ...], lambda it: _try_drafts(it, drafts, best_ms))

    def counters(self, code: str | None) -> Counters:
        """Return the hardware counters of some code, or with None, of the task's own."""

        def count(subject: Subject) -> Counters:
            return subject.counters(None if code is None else subject.build(code, ""))

        return self._once(["counters", code], Counters, count)

    def _once(self, key: object, kind: type[T], measure: Callable[[Subject], T]) -> T:
        name = codec.digest([self._id, key])
        if (found := self._journal.recall(self._target, name, kind)) is None:
            if self._subject is None:
                raise NeedsWorkers
            self._journal.note(self._target, name, found := measure(self._subject))
        return found


def _try_drafts(
    subject: Subject, drafts: Sequence[Draft], best_ms: float | None
) -> tuple[Attempt, ...]:
    attempts = [_tune(subject, draft, is_timed=best_ms is not None) for draft in drafts]
    passed = [index for index, attempt in enumerate(attempts) if not attempt.refusal]
    has_winner = False
    for index in sorted(passed, key=lambda index: attempts[index].time_ms or 0.0):
        attempt = attempts[index]
        candidate = subject.build(attempt.code, drafts[index].summary)
        attempt = replace(attempt, launches=tuple(subject.launches(candidate)))
        is_faster = best_ms is None or MIN_SPEEDUP * (attempt.time_ms or best_ms) <= best_ms
        if is_faster and not has_winner:
            verdict = subject.examine(candidate)
            has_winner = verdict.passed
            refusal = None if verdict.passed else _message(verdict)
            attempt = replace(attempt, refusal=refusal, is_verified=verdict.passed)
        attempts[index] = attempt
    return tuple(attempts)


def _tune(subject: Subject, draft: Draft, *, is_timed: bool) -> Attempt:
    """Try the first settings alone, so that a broken draft costs one trial, then the others."""
    tried: dict[Choice, Attempt] = {}

    def best() -> Choice:
        passed = [choice for choice, attempt in tried.items() if not attempt.refusal]
        return min(passed, key=lambda choice: tried[choice].time_ms or 0.0, default=knobs.first)

    def screen(choices: Sequence[Choice]) -> None:
        candidates = {}
        for choice in (choice for choice in choices if choice not in tried):
            try:
                candidates[choice] = subject.build(knobs.code_at(choice), draft.summary)
            except Refusal as refusal:
                tried[choice] = Attempt(draft.code, _message(refusal.verdict("static")))
        for choice, trial in zip(candidates, subject.screen([*candidates.values()]), strict=True):
            if trial and trial.verdict:  # a repair starts from the draft, with all its knobs
                tried[choice] = Attempt(draft.code, _message(trial.verdict))
            elif trial:
                tried[choice] = Attempt(knobs.code_at(choice), time_ms=trial.time_ms)

    try:
        knobs = Knobs(draft.code)
    except Refusal as refusal:
        return Attempt(draft.code, _message(refusal.verdict("static")))
    screen([knobs.first])
    if not tried:
        return Attempt(draft.code, "their time ran out", had_time=False)
    if is_timed and not tried[knobs.first].refusal:
        screen(knobs.sample(SAMPLES))
        for choice in hill_climb(lambda: (best(), tried[best()].time_ms or 0.0), CLIMB_ROUNDS):
            screen(knobs.list_neighbors(choice))
    return tried[best()]


def _message(verdict: Verdict) -> str:
    return replies.shorten(f"the {verdict.name} gate: {verdict.reason}", MAX_MESSAGE_LENGTH)

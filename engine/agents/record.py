"""Keeps what the agents have tried so far, and formats it for their prompts."""

from dataclasses import dataclass

from kernelopt.engine.agents.prompt import Section
from kernelopt.engine.agents.subject import Attempt, Brief, Draft

BEAM_WIDTH = 2
MAX_SHOWN = 12


@dataclass
class Entry:
    number: int  # 0: where the agents started
    summary: str
    attempt: Attempt
    tunable: str = ""  # its code as it was written, with every `tune`

    def __str__(self) -> str:
        attempt = self.attempt
        if attempt.refusal:
            outcome = f"refused by {attempt.refusal}"
        else:
            outcome = f"{attempt.time_ms * 1e3:.1f} us" if attempt.time_ms else "not timed"
        return f"#{self.number}: {self.summary}\n  -> {outcome}"


class Record:
    def __init__(self, brief: Brief) -> None:
        start = Attempt(brief.task.code, None, brief.task.time_ms, True, brief.launches)
        self.brief = brief
        self.entries = [Entry(0, "the best without the agents", start)]
        self.lessons: list[str] = []  # of this search

    def add(self, draft: Draft, attempt: Attempt) -> Entry:
        self.entries.append(Entry(len(self.entries), draft.summary, attempt, draft.code))
        return self.entries[-1]

    @property
    def best(self) -> Entry:
        return next(entry for entry in reversed(self.entries) if entry.attempt.is_verified)

    @property
    def beam(self) -> list[Entry]:
        """Return the best entry, and the fastest others, whose approach may yet overtake it."""
        others = [e for e in self.entries[1:] if not e.attempt.refusal and e is not self.best]
        return [self.best, *sorted(others, key=lambda e: e.attempt.time_ms or 0.0)][:BEAM_WIDTH]

    def contract(self) -> Section:
        return Section("The contract", self.brief.task.contract)

    def code(self, entry: Entry, *, is_needed: bool = True) -> Section:
        return Section(f"The code of #{entry.number}", entry.attempt.code, "python", is_needed)

    def helpers(self) -> Section:
        return Section("Templates", self.brief.task.helpers, "python", is_needed=False)

    def history(self) -> Section:
        shown = [self.entries[0], *self.entries[1:][-MAX_SHOWN:]]
        return Section("What has been tried", "\n".join(map(str, shown)), is_needed=False)

    def known_lessons(self) -> Section:
        lines = (f"- {each}" for each in dict.fromkeys([*self.lessons, *self.brief.lessons]))
        return Section("Lessons so far", "\n".join(lines), is_needed=False)

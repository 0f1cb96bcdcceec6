"""Builds a question to one agent: Markdown instructions from `prompts/`, and then the data.

A paused run finds its replies by a hash of these messages, so any change to them voids those.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from kernelopt.engine.core.types import Agent
from kernelopt.engine.report.text import fence

T = TypeVar("T")

FOLDER = Path(__file__).with_name("prompts")


@dataclass(frozen=True)
class Section:
    title: str
    data: str
    language: str = "text"
    is_needed: bool = True  # the others go when the model's context is too small


@dataclass(frozen=True)
class Question(Generic[T]):
    agent: Agent
    reply: type[T]
    sections: tuple[Section, ...]
    rules: tuple[str, ...] = ()  # for those who plan or write code
    reply_tokens: int = 400  # the least that is worth asking with
    is_short: bool = False
    complaint: str = ""  # about the reply before

    def messages(self) -> list[dict[str, str]]:
        pages = ["common", *self.rules, self.agent]
        shown = [s for s in self.sections if s.data and (s.is_needed or not self.is_short)]
        if self.complaint:
            shown.append(Section("Your last reply was of no use. Reply again", self.complaint))
        instructions = "\n".join((FOLDER / f"{page}.md").read_text("utf-8") for page in pages)
        data = "\n\n".join(f"## {s.title}\n{fence(s.data, s.language)}" for s in shown)
        return [{"role": "system", "content": instructions}, {"role": "user", "content": data}]

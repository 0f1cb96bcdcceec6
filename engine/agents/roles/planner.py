"""The Planner proposes a few different, concrete changes, knowing what has been tried."""

from dataclasses import dataclass

from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.llm.conversation import AgentsStop, Conversation
from kernelopt.engine.agents.prompt import Question, Section
from kernelopt.engine.agents.record import Record
from kernelopt.engine.agents.roles.executor import Order


@dataclass(frozen=True)
class Plan:
    start_from: int
    change: str


@dataclass(frozen=True)
class Plans:
    plans: tuple[Plan, ...]


def plan(conversation: Conversation, record: Record, findings: str, count: int) -> list[Order]:
    """Return at most `count` changes, each with the candidate that it starts from."""
    beam = {entry.number: entry for entry in record.beam}
    sections = (
        record.contract(),
        record.helpers(),
        *(record.code(entry, is_needed=entry is record.best) for entry in beam.values()),
        Section(f"Findings on #{record.best.number}", findings),
        record.history(),
        record.known_lessons(),
        Section("Plans wanted", f"At most {count}."),
    )
    pages = record.brief.task.pages
    reply = conversation.ask(Question("planner", Plans, sections, pages, 300 * count))
    if reply is None:
        raise AgentsStop(
            "endpoint", f"the Planner's replies were of no use ({conversation.complaint})"
        )
    changes = {replies.shorten(each.change, 1500): each.start_from for each in reply.plans}
    orders = [Order(beam.get(start, record.best), text) for text, start in changes.items() if text]
    return orders[:count]

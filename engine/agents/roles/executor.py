"""The Executor writes one candidate for a plan, and repairs it from a gate's refusal."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.conversation import Conversation
from kernelopt.engine.agents.prompt import Question, Section
from kernelopt.engine.agents.record import Entry, Record
from kernelopt.engine.agents.roles import summarizer
from kernelopt.engine.agents.subject import Draft

MAX_REPAIRS = 2
REPLY_TOKENS = 1500

_FENCED = re.compile(r"(?s)\A\s*```\w*\n(.*)```\s*\Z")


@dataclass(frozen=True)
class Order:
    start: Entry
    change: str
    refused: tuple[Draft, str] | None = None  # the draft before, and the gate's message
    repairs: int = 0


def write(
    conversation: Conversation, record: Record, orders: Sequence[Order]
) -> list[tuple[Order, Draft]]:
    """Ask for all drafts at once. An order that got no usable reply is left out."""
    written = conversation.ask_all([_question(record, order) for order in orders])
    drafts = []
    for order, reply in zip(orders, written, strict=True):
        if reply and reply.code.strip():
            summary = summarizer.strip_claims(reply.summary) or "rewritten by the agents"
            drafts.append((order, Draft(_FENCED.sub(r"\1", reply.code), summary)))
    return drafts


def estimate_tokens(record: Record) -> int:
    """Return what one draft costs, asked and answered, if it starts from the best so far."""
    question = _question(record, Order(record.best, ""))
    text = "".join(message["content"] for message in question.messages())
    return chat.estimate_tokens(text) + question.reply_tokens


def _question(record: Record, order: Order) -> Question[Draft]:
    sections = [
        record.contract(),
        record.helpers(),
        record.code(order.start, is_needed=not order.refused),
        record.known_lessons(),
        Section("The plan", order.change),
    ]
    if order.refused:
        draft, message = order.refused
        sections.append(Section("Your draft, to be repaired", draft.code, "python"))
        sections.append(Section("Why it was refused", f"Try {order.repairs}: {message}"))
    reply_tokens = max(REPLY_TOKENS, chat.estimate_tokens(order.start.attempt.code))
    return Question("executor", Draft, tuple(sections), record.brief.task.pages, reply_tokens)

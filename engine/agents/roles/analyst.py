"""The Analyst names the bottleneck, and estimates how much can be gained."""

from dataclasses import dataclass
from typing import Literal

from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.llm.conversation import AgentsStop, Conversation
from kernelopt.engine.agents.prompt import Question, Section
from kernelopt.engine.agents.record import Record


@dataclass(frozen=True)
class Diagnosis:
    reasoning: str
    bottleneck: Literal["traffic", "access pattern", "instructions", "latency", "launches", "none"]
    possible_speedup: float
    stop: bool


def diagnose(conversation: Conversation, record: Record, evidence: str) -> str:
    """Return the diagnosis as text for the Planner, or stop if nothing is left to gain."""
    sections = (
        record.contract(),
        record.code(record.best, is_needed=False),
        Section("Evidence", evidence),
        record.history(),
    )
    diagnosis = conversation.ask(Question("analyst", Diagnosis, sections))
    if diagnosis is None:
        return ""
    if diagnosis.stop:
        raise AgentsStop(
            "no-gain", f"the Analyst saw no more to gain (bottleneck: {diagnosis.bottleneck})"
        )
    verdict = f"Bottleneck: {diagnosis.bottleneck}. To gain: {diagnosis.possible_speedup:.3g}x."
    return f"{verdict} {replies.shorten(diagnosis.reasoning, 1200)}"

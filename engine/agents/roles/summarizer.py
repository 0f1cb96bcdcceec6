"""The Summarizer writes a round's lessons, and the report's account of what changed and why."""

import re
from dataclasses import dataclass

from kernelopt.engine.agents.llm import replies
from kernelopt.engine.agents.llm.conversation import Conversation
from kernelopt.engine.agents.prompt import Question
from kernelopt.engine.agents.record import Record
from kernelopt.engine.store.tuning_cache import MAX_LESSON_LENGTH

MAX_LESSONS = 3
MAX_DESCRIPTION_LENGTH = 380  # a cell of the report

_CLAIM = re.compile(
    r"\d\s*(?:%|[x\u00d7](?!\s*\w*\d)|(?:percent|times|fold|[mnu\xb5\u03bc]?s|\w*seconds?"
    r"|[KMGT]i?B/s|[GT]FLOP\w*)\b)|speed-?up|(?:twice|times) (?:as fast|faster)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Review:
    lessons: tuple[str, ...]
    what_changed_and_why: str


def review(conversation: Conversation, record: Record, *, has_new_best: bool) -> None:
    """Add to the record's lessons, and reword the description of a new best candidate."""
    best = record.best
    sections = (record.contract(), record.history(), record.known_lessons())
    code = (record.code(best, is_needed=False),) if has_new_best else ()
    if reply := conversation.ask(Question("summarizer", Review, (*sections, *code))):
        lessons = [
            replies.shorten(lesson, MAX_LESSON_LENGTH) for lesson in reply.lessons[:MAX_LESSONS]
        ]
        record.lessons[:0] = filter(None, lessons)
        if has_new_best:
            best.summary = strip_claims(reply.what_changed_and_why) or best.summary


def strip_claims(text: str) -> str:
    """Drop each sentence with a time, a rate or a speedup. Only measurements may give those."""
    sentences = re.split(r"(?<=[.;!?]) ", replies.shorten(text, 4 * MAX_DESCRIPTION_LENGTH))
    kept = " ".join(sentence for sentence in sentences if not _CLAIM.search(sentence))
    return replies.shorten(kept, MAX_DESCRIPTION_LENGTH).rstrip(".; ")

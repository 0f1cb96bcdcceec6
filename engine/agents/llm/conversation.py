"""Asks questions within a budget of tokens, and once more where a reply is unusable."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kernelopt.engine.agents.llm import chat, replies
from kernelopt.engine.agents.llm.chat import Reply, Request
from kernelopt.engine.agents.llm.exchange import Exchange
from kernelopt.engine.agents.prompt import Question
from kernelopt.engine.core.types import AgentsStopCause, Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

TRIES = 2
_REASONS = {
    "roofline": "the kernel is at the GPU's roofline",
    "no-gpu": "a candidate passed, and only a GPU could rank more",
    "rounds": "they had used all their rounds",
    "tokens": "their tokens were spent",
    "budget": "their time ran out",
}


class AgentsStop(Exception):
    """A stop ends the agents' search on one subject. Its text is for the report."""

    def __init__(self, cause: AgentsStopCause, reason: str = "") -> None:
        super().__init__(reason or _REASONS[cause])
        self.cause = cause


class Conversation:
    def __init__(self, exchange: Exchange, settings: Settings, tokens: int) -> None:
        self._exchange, self._settings, self._budget = exchange, settings, tokens
        self.tokens = 0
        self.requests: set[str] = set()
        self.is_estimated = False
        self.complaint = ""  # about the latest reply that was of no use

    @property
    def tokens_left(self) -> int:
        return self._budget - self.tokens

    def ask(self, question: Question[T]) -> T | None:
        return self.ask_all([question])[0]

    def ask_all(self, questions: Sequence[Question[T]]) -> list[T | None]:
        """Return each answer, or None for an unusable one. Stop the agents if none came."""
        answers: dict[int, T] = {}
        pending, stop = dict(enumerate(questions)), None
        for _ in range(TRIES):
            requests = self._fit_to_budget(pending)
            if len(requests) < len(pending):
                stop = stop or AgentsStop("tokens")
            asked, pending = pending, {}
            got = self._exchange.replies([*requests.values()])
            for (index, request), reply in zip(requests.items(), got, strict=True):
                self._count(request, reply)
                if reply.error and (asked[index].is_short or not reply.overflowed):
                    failure = replies.shorten(reply.error, 300)
                    log.debug("the endpoint failed on %s: %s", request.name, failure)
                    stop = AgentsStop("endpoint", f"the endpoint failed ({failure})")
                    continue
                try:
                    answers[index] = replies.parse(asked[index].reply, reply.text)
                except ValueError as error:
                    log.debug("the reply to %s is unusable: %s", request.name, reply.error or error)
                    pending[index] = self._rephrase(asked[index], reply, error)
        if stop and not answers:
            raise stop
        return [answers.get(index) for index in range(len(questions))]

    def _rephrase(self, question: Question[T], reply: Reply, error: ValueError) -> Question[T]:
        if reply.overflowed:
            self.complaint = "the request did not fit the model's context"
            return replace(question, is_short=True, complaint="Keep it short.")
        cause = "it was cut off for its length" if reply.is_cut_off else str(error)
        if reply.refusal:
            cause = f"the model refused: {reply.refusal}"
        self.complaint = replies.shorten(cause, 200)
        return replace(question, complaint=self.complaint)

    def _fit_to_budget(self, questions: dict[int, Question[Any]]) -> dict[int, Request]:
        """Return the first requests that fit the budget, with the spare tokens shared out."""
        requests, spare = {}, self.tokens_left
        for index, question in questions.items():
            model = self._settings.agents.models.get(question.agent) or self._settings.llm or ""
            form = replies.schema(question.reply)
            effort = self._settings.agents.reasoning_effort
            request = Request(question.agent, model, question.messages(), form, 0, effort)
            if request.tokens + question.reply_tokens <= spare:
                spare -= request.tokens + question.reply_tokens
                requests[index] = request
        for index, request in requests.items():
            question, cap = questions[index], self._settings.agents.reply_tokens
            # Some servers count the longest reply allowed against the context.
            extra = 0 if question.is_short else spare // len(requests)
            requests[index] = replace(request, max_tokens=min(cap, question.reply_tokens + extra))
        return requests

    def _count(self, request: Request, reply: Reply) -> None:
        is_new = request.name not in self.requests  # the exchange answers a repeat for nothing
        self.requests.add(request.name)
        if is_new and not reply.error:
            # A reply that was cut off used all of its limit, also if it spent it on thinking.
            received = request.max_tokens if reply.is_cut_off else chat.estimate_tokens(reply.text)
            self.tokens += reply.tokens or request.tokens + received
            self.is_estimated |= reply.tokens is None

"""Sends requests to an OpenAI-compatible endpoint, all at once and within a deadline."""

import asyncio
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import openai

from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.chat import Reply, Request
from kernelopt.engine.core import redaction
from kernelopt.engine.core.clock import Clock

log = logging.getLogger(__name__)

RETRIES = 3  # by the `openai` package: after 408, 409, 429, 5xx and lost connections
POLL_S = 0.2
# The rest of the time is for the replies that did come.
MAX_TIME_SHARE = 0.7
# The names for a reply's limit, in the order tried. Ollama silently ignores the newer name, so both
# go first. OpenAI refuses the two together, and some servers refuse the newer one.
LIMIT_NAMES = (("max_completion_tokens", "max_tokens"), ("max_completion_tokens",), ("max_tokens",))


class Dialect:
    """A dialect is the parameters that one model takes, as learned from its server's refusals."""

    def __init__(self) -> None:
        self._limit_names = list(LIMIT_NAMES)
        self._unsupported: set[str] = set()

    def fit(self, body: dict[str, Any]) -> dict[str, Any]:
        left_out = {"max_completion_tokens", *self._unsupported}
        limits = dict.fromkeys(self._limit_names[0], body["max_completion_tokens"])
        return {name: value for name, value in body.items() if name not in left_out} | limits

    def learn(self, body: dict[str, Any], refusal: str) -> bool:
        """Give up the parameters that the refusal of `body` names. Return whether there are any."""
        words = set(re.findall(r"\w+", refusal.replace("json_schema", "response_format")))
        named = words & body.keys() & {"response_format", "reasoning_effort"}
        if body.get("reasoning_effort") in words:  # the model reasons, and the value is a mistake
            named.discard("reasoning_effort")
        self._unsupported |= named
        sent = tuple(name for name in LIMIT_NAMES[0] if name in body)
        if words.isdisjoint(sent) or sent == LIMIT_NAMES[-1]:
            return bool(named)
        self._limit_names = [names for names in self._limit_names if names != sent]
        return True


class Endpoint:
    def __init__(self, clock: Clock, timeout_s: float) -> None:
        self._clock, self._timeout_s = clock, timeout_s
        self._dialects: dict[str, Dialect] = defaultdict(Dialect)

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        """Return a reply for each request. A failure is a reply with an error."""
        self._clock.check()
        return asyncio.run(self._send(requests))

    async def _send(self, requests: Sequence[Request]) -> list[Reply]:
        timeout_s = min(self._timeout_s, MAX_TIME_SHARE * self._clock.left_s)
        try:
            client = openai.AsyncOpenAI(
                api_key=chat.api_key() or "none",  # a local server needs none
                base_url=os.environ.get("OPENAI_BASE_URL", "").strip() or chat.DEFAULT_URL,
                max_retries=RETRIES,
                timeout=None,  # that one is for each read, and a trickle would never reach it
            )
        except Exception as error:  # noqa: BLE001 - the HTTP library's own, which quote the URL
            log.debug("cannot make a client: %s", type(error).__name__)
            return [Reply(error="OPENAI_BASE_URL or a proxy setting is not valid")] * len(requests)
        async with client:
            tasks = [asyncio.create_task(self._ask(client, each, timeout_s)) for each in requests]
            while (await asyncio.wait(tasks, timeout=POLL_S))[1]:
                self._clock.tick()
            return [task.result() for task in tasks]

    async def _ask(self, client: openai.AsyncOpenAI, request: Request, timeout_s: float) -> Reply:
        try:
            content = await asyncio.wait_for(self._post(client, request), timeout_s)
        except TimeoutError:
            return Reply(error=f"it did not answer within {timeout_s:.0f} s")
        except openai.APIStatusError as error:
            return _read_failure(error)
        except (openai.OpenAIError, ValueError) as error:  # its text may quote the key or the URL
            return Reply(error=f"it could not be reached ({type(error).__name__})")
        return chat.read(content) or Reply(error="its answer is not a chat completion")

    async def _post(self, client: openai.AsyncOpenAI, request: Request) -> str:
        """Post a request, and again without any parameter that the server refuses."""
        dialect = self._dialects[request.model]
        while True:
            body = dialect.fit(request.body())
            try:
                return str((await client.chat.completions.with_raw_response.create(**body)).text)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                text, reply = error.response.text, _read_failure(error)
                is_too_long = reply.is_cut_off or Reply(error=text).overflowed
                if is_too_long or not dialect.learn(body, text):
                    raise
                log.debug("asking %s again with fewer parameters: %s", request.model, reply.error)


def _read_failure(error: openai.APIStatusError) -> Reply:
    if isinstance(error, openai.AuthenticationError):
        return Reply(error="HTTP 401: check OPENAI_API_KEY")
    reply = chat.read(error.response.text)
    if reply and reply.is_cut_off:
        return reply
    detail = redaction.redact(reply.error if reply and reply.error else error.response.text)
    detail = redaction.redact_abbreviated(chat.api_key(), detail)
    return Reply(error=f"HTTP {error.status_code}: {detail[:500]}")

"""Sends requests to an OpenAI-compatible endpoint, all at once and within a deadline."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import openai

from kernelopt.engine.agents import chat
from kernelopt.engine.agents.chat import Reply, Request
from kernelopt.engine.clock import Clock

RETRIES = 3  # by the `openai` package: after 408, 409, 429, 5xx and lost connections
POLL_S = 0.2
# The rest of the time is for the replies that did come.
MOST_OF_THE_TIME = 0.7


class Endpoint:
    def __init__(self, clock: Clock, timeout_s: float) -> None:
        self._clock, self._timeout_s = clock, timeout_s
        self._unsupported: set[str] = set()

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        """A failure is a reply with an error."""
        self._clock.check()
        return asyncio.run(self._send(requests))

    async def _send(self, requests: Sequence[Request]) -> list[Reply]:
        timeout_s = min(self._timeout_s, MOST_OF_THE_TIME * self._clock.left_s)
        try:
            client = openai.AsyncOpenAI(
                api_key=chat.api_key() or "none",  # a local server needs none
                base_url=os.environ.get("OPENAI_BASE_URL", "").strip() or chat.DEFAULT_URL,
                max_retries=RETRIES,
                timeout=None,  # that one is for each read, and a trickle would never reach it
            )
        except Exception:  # noqa: BLE001 - the HTTP library's own errors, which quote the URL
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
            return Reply(error=_describe(error))
        except (openai.OpenAIError, ValueError) as error:  # its text may quote the key or the URL
            return Reply(error=f"it could not be reached ({type(error).__name__})")
        return chat.read(content) or Reply(error="its answer is not a chat completion")

    async def _post(self, client: openai.AsyncOpenAI, request: Request) -> str:
        """Goes on without a parameter that the server names as the cause of a refusal."""
        while True:
            body = self._fitted(request.body())
            try:
                return str((await client.chat.completions.with_raw_response.create(**body)).text)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                text = error.response.text.replace("json_schema", "response_format")
                optional = body.keys() & {"max_completion_tokens", "response_format"}
                named = {name for name in optional if name in text}
                if not named or Reply(error=text).overflowed:
                    raise
                self._unsupported |= named

    def _fitted(self, body: dict[str, Any]) -> dict[str, Any]:
        if "max_completion_tokens" in self._unsupported:
            body["max_tokens"] = body["max_completion_tokens"]
        return {name: value for name, value in body.items() if name not in self._unsupported}


def _describe(error: openai.APIStatusError) -> str:
    if isinstance(error, (openai.AuthenticationError, openai.PermissionDeniedError)):
        return f"HTTP {error.status_code}: check OPENAI_API_KEY"  # the body may quote part of it
    reply = chat.read(error.response.text)
    detail = reply.error if reply and reply.error else chat.without_key(error.response.text)
    return f"HTTP {error.status_code}: {detail[:500]}"

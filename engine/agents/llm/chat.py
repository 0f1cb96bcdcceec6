"""Defines a chat completion's request and reply, for both the endpoint and the exchange files."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core import codec, redaction

DEFAULT_URL = "https://api.openai.com/v1"
# About SmolLM2's rate on Inductor's kernels, which are full of digits. Prose takes fewer tokens.
CHARACTERS_PER_TOKEN = 2.2

_OVERFLOW = re.compile(
    r"context[ _](size|length|window)|exceed_context|(prompt|input) is too long|too many tokens",
    re.IGNORECASE,
)
# OpenAI and Azure answer with this error where thinking used up all of a reply's tokens.
_CUT_OFF = re.compile(r"could not finish the message|output limit was reached", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    agent: str
    model: str
    messages: list[dict[str, str]]
    schema: dict[str, Any]
    max_tokens: int = 0
    reasoning_effort: str | None = None

    @property
    def name(self) -> str:
        """Return a name made from the content, so that no reply is taken for another question's."""
        return f"{self.agent}-{codec.digest(self.messages)}"

    @property
    def tokens(self) -> int:
        text = "".join(message["content"] for message in self.messages)
        return estimate_tokens(json.dumps(self.schema) + text)

    def body(self) -> dict[str, Any]:
        """Return the JSON body. Reasoning models refuse `temperature` and `max_tokens`."""
        form = {"name": self.agent, "strict": True, "schema": self.schema}
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return {
            "model": self.model,
            "messages": [{**m, "content": mask_key(m["content"])} for m in self.messages],
            "response_format": {"type": "json_schema", "json_schema": form},
            "max_completion_tokens": self.max_tokens,
            **effort,
        }


@dataclass(frozen=True)
class Reply:
    text: str = ""
    is_cut_off: bool = False
    tokens: int | None = None  # of the request too, where the endpoint counts them
    error: str | None = None
    refusal: str | None = None  # why the model declined to answer

    @property
    def overflowed(self) -> bool:
        return bool(_OVERFLOW.search(self.error or ""))

    def body(self) -> dict[str, Any]:
        if self.error:
            return {"error": {"message": self.error}}
        reason = "length" if self.is_cut_off else "stop"
        message = {"role": "assistant", "content": self.text, "refusal": self.refusal}
        choice = {"finish_reason": reason, "message": message}
        return {"choices": [choice], "usage": {"total_tokens": self.tokens}}


def read(content: str) -> Reply | None:
    """Parse a chat completion or an API error. Return None if `content` is neither."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):  # plain text, which the caller handles
        return None
    match body:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            text, refusal = (mask_key(_join_parts(message, kind)) for kind in ("text", "refusal"))
            reason = choice.get("finish_reason")
            if reason == "content_filter":
                refusal = refusal or "the endpoint's content filter stopped it"
            tokens = _read_usage(body.get("usage"))
            return Reply(text, reason == "length", tokens, refusal=refusal or None)
        case {"error": {"message": str(error)}} | {"error": str(error)}:
            if _CUT_OFF.search(error):
                return Reply(is_cut_off=True)
            return Reply(error=mask_key(error) or "an error with no message")
    return None


def _join_parts(message: dict[str, Any], kind: str) -> str:
    """Return a message's text or refusal. `content` may be a list of parts, such as thoughts."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    typed = (part for part in parts if isinstance(part, dict) and part.get("type", kind) == kind)
    pieces = (part.get(kind) for part in (message, *typed))
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _read_usage(usage: object) -> int | None:
    match usage:
        case {"total_tokens": int(total)} if total > 0:
            return total
        case {"prompt_tokens": int(sent), "completion_tokens": int(got)} if min(sent, got) > 0:
            return sent + got
    return None


def estimate_tokens(text: str) -> int:
    return round(len(text) / CHARACTERS_PER_TOKEN)


def api_key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def mask_key(text: str) -> str:
    return redaction.redact_one(api_key(), text)

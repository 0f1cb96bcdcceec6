"""Typed replies: a dataclass as a JSON schema, and a model's text as that dataclass."""

import contextlib
import dataclasses
import json
import typing
from typing import Any, Literal, TypeVar

from kernelopt.engine.core import codec

T = TypeVar("T")

MAX_REPLY_LENGTH = 100_000

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_DECODER = json.JSONDecoder(strict=False)


def schema(kind: Any) -> dict[str, Any]:
    """In the subset that strict structured output takes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return {"type": "string", "enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": schema(arguments[0])}
    if not dataclasses.is_dataclass(kind):
        return {"type": _SCALARS[kind]}
    fields = {name: schema(hint) for name, hint in typing.get_type_hints(kind).items()}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def parse(kind: type[T], text: str) -> T:
    """Raises ValueError. An endpoint that enforces no schema may put prose or a fence round it."""
    text = _without_thoughts(text)
    if len(text) > MAX_REPLY_LENGTH:
        raise ValueError(f"it is over {MAX_REPLY_LENGTH:,} characters long")
    if "{" not in text:
        raise ValueError("it holds no JSON object")
    try:
        data, _ = _DECODER.raw_decode(text, text.index("{"))
        json.dumps(data, ensure_ascii=False, allow_nan=False).encode()  # no NaN, no half characters
        return codec.decode(kind, data)
    except (RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _without_thoughts(text: str) -> str:
    """Return what follows `</think>`. Many chat templates put the opening tag in the prompt."""
    thoughts, tag, answer = text.partition("</think>")
    if text.lstrip().startswith("<think>"):
        return answer
    with contextlib.suppress(ValueError, RecursionError):
        if _DECODER.raw_decode(text, thoughts.index("{"))[1] > len(thoughts):
            return text  # the tag is quoted inside the answer
    return answer if tag else text


def shorten(text: str, length: int) -> str:
    """A model's prose, fit to be quoted."""
    printable = "".join(
        character for character in " ".join(text.split()) if character.isprintable()
    )
    return printable if len(printable) <= length else f"{printable[: length - 1]}…"

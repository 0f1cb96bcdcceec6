"""Turns a dataclass into a JSON schema, and a model's text into that dataclass."""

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
    """Return the schema of `kind`, in the subset that strict structured output accepts."""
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
    """Parse the first JSON object, even inside prose or a fence, or raise ValueError."""
    text = _strip_thoughts(text)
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


def _strip_thoughts(text: str) -> str:
    """Return what follows `</think>`. Many chat templates put the opening tag in the prompt."""
    thoughts, tag, answer = text.partition("</think>")
    if text.lstrip().startswith("<think>"):
        return answer
    with contextlib.suppress(ValueError, RecursionError):  # then no JSON object spans the tag
        if _DECODER.raw_decode(text, thoughts.index("{"))[1] > len(thoughts):
            return text  # the tag is quoted inside the answer
    return answer if tag else text


def shorten(text: str, length: int) -> str:
    """Return a model's prose as one printable line of at most `length` characters."""
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    return printable if len(printable) <= length else f"{printable[: length - 1]}…"

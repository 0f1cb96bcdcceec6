"""These functions keep text from repositories, tracebacks and LLMs from acting as markup.

Secrets are redacted first, since escaping or cutting one would disguise it.
"""

import html
import re

from kernelopt.engine.core.redaction import redact

# An underscore inside a word is no emphasis, and paths and kernel names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
# GitHub finds mentions, references, links and emoji after it has undone backslashes and
# entities. Only a character in the middle stops it, so these places get one with no width.
_AUTOMATIC = re.compile(
    r"(?<=[@#])|(?<=:)(?=:|//|[\w+-]+:)|(?<=www)(?=\.)|(?<=gh-)(?=\d)", re.IGNORECASE
)
# An Actions runner obeys `::name::` at the start of a log line, and `##[name]` anywhere in one.
_WORKFLOW_COMMAND = re.compile(r"^ *:(?=:)|##(?=\[)", re.MULTILINE)
_ZERO_WIDTH_SPACE = "\u200b"


def escape(text: str) -> str:
    """Return one line of Markdown that shows `text` literally, in a paragraph or a table cell."""
    line = _AUTOMATIC.sub(_ZERO_WIDTH_SPACE, " ".join(_make_visible(text).split()))
    line = _MARKUP.sub(r"\\\g<0>", html.escape(line, quote=False))
    return _LIST_NUMBER.sub(r"\g<0>\\", line)


def sanitize(text: str) -> str:
    """Return `text` for a terminal or a job's log: no secrets, controls or workflow commands."""
    return _WORKFLOW_COMMAND.sub(r"\g<0> ", _make_visible(text))


def fence(text: str, language: str = "text") -> str:
    """Return a code block with exactly `text`, whose fence nothing in it can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    ticks = "`" * max(3, longest + 1)
    body = text.removesuffix("\n")
    return f"{ticks}{language}\n{body}\n{ticks}"


def shorten(text: str, length: int) -> str:
    """Cut the middle out of a long text, since a traceback says the most in its last line."""
    text = redact(text)
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} … {text[-(length // 2) :]}"


def _make_visible(text: str) -> str:
    lines = redact(text).expandtabs(4).splitlines()
    return "\n".join("".join(c if c.isprintable() else "\ufffd" for c in line) for line in lines)

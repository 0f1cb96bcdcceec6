"""Reduces GitHub's event payloads to what happened, and to which pull request.

An event is only a reason to look. The bot reads the pull request anew before it acts, so events may
come late, twice or out of order.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

from kernelopt.bot import commands
from kernelopt.bot.commands import Command
from kernelopt.bot.github.resources import Repo, User, format_time, parse_time
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput

MAX_BYTES = 25 * 2**20  # the most that GitHub sends
DISPATCH = "workflow_dispatch"
DISPATCH_INPUT = "pull-request"
REFRESH_TRIGGERS = ("schedule", DISPATCH)  # unless they name a pull request

# Gitea says "synchronized".
_PULL_ACTIONS = ("opened", "reopened", "synchronize", "synchronized", "ready_for_review", "closed")


@dataclass(frozen=True)
class Event:
    """An event is what the service stores of a delivery, so its field names are a format."""

    kind: Literal["change", "comment", "dispatch"]
    repository: str
    number: int
    at: str  # ISO 8601, by GitHub's clock where it gives one
    command: Command | None = None  # None: nobody asked for this run
    comment_id: int = 0
    author: User | None = None  # of the comment

    KEY_FIELDS = "kind repository number at command comment_id author"


def parse(name: str, body: bytes) -> Event | None:
    """Return None for an event that gives no reason to look at a pull request."""
    readers = {"pull_request": _read_pull, "issue_comment": _read_comment, DISPATCH: _read_dispatch}
    try:
        payload = codec.decode(dict[str, Any], json.loads(body))
        event = readers[name](payload) if name in readers else None
        if event:
            parse_time(event.at)  # to refuse a malformed time now
        return event
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the body is not the JSON object of this event: {error}") from None


@dataclass(frozen=True)
class _Issue:
    number: int
    updated_at: str = ""
    pull_request: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Comment:
    id: int
    body: str
    created_at: str = ""
    user: User | None = None


def _read_pull(payload: dict[str, Any]) -> Event | None:
    if _decode(payload, "action", str) not in _PULL_ACTIONS:
        return None
    pull = _decode(payload, "pull_request", _Issue)
    return Event("change", _read_repository(payload), pull.number, pull.updated_at or format_time())


def _read_comment(payload: dict[str, Any]) -> Event | None:
    # An edit is no command: it may come from someone other than the comment's author.
    if _decode(payload, "action", str) != "created":
        return None
    issue, comment = _decode(payload, "issue", _Issue), _decode(payload, "comment", _Comment)
    command = commands.parse(comment.body)
    if issue.pull_request is None or command is None or not comment.user or comment.user.is_bot:
        return None
    repository, at = _read_repository(payload), comment.created_at or format_time()
    return Event("comment", repository, issue.number, at, command, comment.id, comment.user)


def _read_dispatch(payload: dict[str, Any]) -> Event | None:
    inputs = payload.get("inputs")
    given = inputs.get(DISPATCH_INPUT) if isinstance(inputs, dict) else None
    if not (number := "" if given is None else str(given).strip(" #")):
        return None
    if not number.isdecimal():
        raise BadInput(f"the input {DISPATCH_INPUT} must be a pull request's number")
    return Event("dispatch", _read_repository(payload), int(number), format_time(), Command("run"))


def _read_repository(payload: dict[str, Any]) -> str:
    return str(_decode(payload, "repository", Repo).full_name)


def _decode(payload: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in payload:
        raise codec.DecodeError(f"it has no {name}")
    return codec.decode(kind, payload[name])

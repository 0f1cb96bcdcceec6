"""GitHub's event payloads, cut down to what happened and where.

An event is only a reason to look. The bot reads the pull request anew before it acts, so events
may come late, twice or out of order.
"""

import json
import time
from dataclasses import dataclass
from typing import Any, Literal

from kernelopt.bot import commands
from kernelopt.bot.commands import Command
from kernelopt.bot.github.resources import Repo, User, seconds, timestamp
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput

MAX_BYTES = 25 * 2**20  # the most that GitHub sends
DISPATCH_INPUT = "pull-request"
CHECKUPS = ("schedule", "workflow_dispatch")  # unless they name a pull request

# Gitea says "synchronized".
_PULL_ACTIONS = ("opened", "reopened", "synchronize", "synchronized", "ready_for_review", "closed")


@dataclass(frozen=True)
class Event:
    kind: Literal["change", "comment", "dispatch"]
    repository: str
    number: int
    at: str  # ISO 8601, by GitHub's clock where it gives one
    command: Command | None = None  # None: nobody asked for this run
    comment_id: int = 0
    author: User | None = None  # of the comment

    KEY_FIELDS = "kind repository number at command comment_id author"


def parse(name: str, body: bytes) -> Event | None:
    """None for an event that gives no reason to look at a pull request."""
    try:
        payload = codec.decode(dict[str, Any], json.loads(body))
        reader = _READERS.get(name)
        event = reader(payload) if reader else None
        if event:
            seconds(event.at)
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


def _pull_request(payload: dict[str, Any]) -> Event | None:
    if _field(payload, "action", str) not in _PULL_ACTIONS:
        return None
    pull = _field(payload, "pull_request", _Issue)
    return Event("change", _repository(payload), pull.number, pull.updated_at or _now())


def _issue_comment(payload: dict[str, Any]) -> Event | None:
    # An edit is no command: it may come from someone other than the comment's author.
    if _field(payload, "action", str) != "created":
        return None
    issue, comment = _field(payload, "issue", _Issue), _field(payload, "comment", _Comment)
    command = commands.parse(comment.body)
    if issue.pull_request is None or command is None or not comment.user or comment.user.is_bot:
        return None
    at = comment.created_at or _now()
    return Event(
        "comment", _repository(payload), issue.number, at, command, comment.id, comment.user
    )


def _workflow_dispatch(payload: dict[str, Any]) -> Event | None:
    inputs = payload.get("inputs")
    given = inputs.get(DISPATCH_INPUT) if isinstance(inputs, dict) else None
    if not (number := "" if given is None else str(given).strip(" #")):
        return None
    if not number.isdecimal():
        raise BadInput(f"the input {DISPATCH_INPUT} must be a pull request's number")
    return Event("dispatch", _repository(payload), int(number), _now(), Command("run"))


_READERS = {
    "pull_request": _pull_request,
    "issue_comment": _issue_comment,
    "workflow_dispatch": _workflow_dispatch,
}


def _field(payload: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in payload:
        raise codec.DecodeError(f"it has no {name}")
    return codec.decode(kind, payload[name])


def _repository(payload: dict[str, Any]) -> str:
    return str(_field(payload, "repository", Repo).full_name)


def _now() -> str:
    return timestamp(time.time())

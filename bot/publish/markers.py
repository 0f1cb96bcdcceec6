"""Keeps the bot's state in a hidden first line of each comment and pull request that it writes."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Result

Phase = Literal["running", "settled", "unsettled"]  # only a command reruns a settled commit

VERSION = 1
MAX_DIGESTS = 150  # in one list, which then takes 3,000 characters

_LINE = re.compile(r"<!-- kernelopt:(?P<kind>[a-z-]+) v(?P<version>\d{1,6}) (?P<data>\{.*\}) -->")


@dataclass(frozen=True)
class Sticky:
    """This marks the one comment that says where a pull request stands."""

    kind: ClassVar[str] = "sticky"
    sha: str
    phase: Phase
    gpu: str = ""  # each kind of GPU has a comment of its own


@dataclass(frozen=True)
class Reply:
    """This marks the answer to the command in the comment `to`."""

    kind: ClassVar[str] = "reply"
    to: int


@dataclass(frozen=True)
class Offer:
    """This marks a follow-up, and identifies the change that it offers."""

    kind: ClassVar[str] = "follow-up"
    sha: str = ""  # the commit that was measured
    # These are digests, which are short and cannot end the HTML comment.
    paths: tuple[str, ...] = ()  # of the targets that it speeds up
    changes: tuple[str, ...] = ()  # of the kernels that it replaces or retires
    withdrawn: bool = False  # the bot closed it, so that is no refusal
    card: str = ""  # of a refresh: the kind of GPU that made it

    @classmethod
    def from_result(cls, result: Result) -> "Offer":
        won = {target.name for target in result.improved}
        # A search does not find the same bytes twice, so a change is known by what it replaces.
        changes = [(t.name, r.kernels) for t in result.improved for r in t.replacements]
        changes += [
            (f"retire {r.target}", r.kernels) for r in result.retired if r.target not in won
        ]
        owners = won | {retired.target for retired in result.retired}
        paths = [target.path for target in result.targets if target.name in owners]
        return cls(result.head_sha or "", digest_all(paths), digest_all(changes))

    def may_cover(self, path: str) -> bool:
        return not self.paths or codec.digest(path) in self.paths


M = TypeVar("M", bound=Sticky | Reply | Offer)


def mark(marker: Sticky | Reply | Offer, text: str) -> str:
    data = json.dumps(codec.encode(marker))
    return f"<!-- kernelopt:{marker.kind} v{VERSION} {data} -->\n{text}"


def read(kind: type[M], body: str | None) -> M | None:
    """Return the marker in the first line. Later lines do not count, since they may quote one."""
    match = _LINE.match(body or "")
    if match is None or match["kind"] != kind.kind:
        return None
    if int(match["version"]) > VERSION:
        raise BadInput("a newer kernelopt wrote to this pull request: upgrade kernelopt")
    with ignoring(f"reading a {kind.kind} marker", ValueError):
        return codec.decode(kind, json.loads(match["data"]))
    return None


def is_marked(body: str) -> bool:
    return _LINE.match(body) is not None


def strip(body: str | None) -> str:
    body = body or ""
    return body.partition("\n")[2] if is_marked(body) else body


def digest_all(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(sorted(set(map(codec.digest, values)))[:MAX_DIGESTS])

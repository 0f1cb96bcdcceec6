"""The bot's memory: one hidden line at the top of each comment and pull request that it writes."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Result

VERSION = 1
MAX_DIGESTS = 150  # in one list, which then takes 3,000 characters

_LINE = re.compile(r"<!-- kernelopt:(?P<kind>[a-z-]+) v(?P<version>\d{1,6}) (?P<data>\{.*\}) -->")


class Marker(Protocol):
    kind: ClassVar[str]


M = TypeVar("M", bound=Marker)


@dataclass(frozen=True)
class Sticky:
    """On the one comment that says where a pull request stands."""

    kind: ClassVar[str] = "sticky"
    sha: str
    phase: Literal["running", "settled", "unsettled"]  # settled: only a command runs it again
    gpu: str = ""  # each kind of GPU has a comment of its own


@dataclass(frozen=True)
class Reply:
    """On the answer to a command."""

    kind: ClassVar[str] = "reply"
    to: int


@dataclass(frozen=True)
class Offer:
    """On a follow-up."""

    kind: ClassVar[str] = "follow-up"
    sha: str = ""  # the commit that was measured
    # Digests: they are short, and cannot end the HTML comment.
    paths: tuple[str, ...] = ()  # of the targets that it speeds up
    changes: tuple[str, ...] = ()  # of the pieces of those that it replaces
    withdrawn: bool = False  # the bot closed it, so that is no refusal
    card: str = ""  # of a refresh: the kind of GPU that made it

    @classmethod
    def of(cls, result: Result) -> "Offer":
        won = {target.name for target in result.improved}
        # A search does not find the same bytes twice, so a change is known by what it replaces.
        changes = [(t.name, r.kernels) for t in result.improved for r in t.replacements]
        changes += [
            (f"retire {r.target}", r.kernels) for r in result.retired if r.target not in won
        ]
        owners = won | {retired.target for retired in result.retired}
        paths = [target.path for target in result.targets if target.name in owners]
        return cls(result.head_sha or "", digests(paths), digests(changes))

    def may_cover(self, path: str) -> bool:
        return not self.paths or codec.digest(path) in self.paths


def mark(marker: Marker, text: str) -> str:
    data = json.dumps(codec.encode(marker))
    return f"<!-- kernelopt:{marker.kind} v{VERSION} {data} -->\n{text}"


def read(kind: type[M], body: str | None) -> M | None:
    """Only the first line counts: the rest may quote anything."""
    match = _LINE.match(body or "")
    if match is None or match["kind"] != kind.kind:
        return None
    if int(match["version"]) > VERSION:
        raise BadInput("a newer kernelopt wrote to this pull request: upgrade kernelopt")
    try:
        return codec.decode(kind, json.loads(match["data"]))
    except ValueError:
        return None


def is_marked(body: str) -> bool:
    return _LINE.match(body) is not None


def text_of(body: str | None) -> str:
    body = body or ""
    return body.partition("\n")[2] if is_marked(body) else body


def digests(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(sorted(set(map(codec.digest, values)))[:MAX_DIGESTS])

"""Parses the `/kernelopt` commands in comments."""

import logging
import shlex
from dataclasses import dataclass
from typing import Literal

from kernelopt.bot.github.resources import FULL_SHA

PREFIX = "/kernelopt"
MAX_LENGTH = 2000

HELP = """\
| Comment | Does |
|---|---|
| `/kernelopt` | Measures the models that this pull request changes. |
| `/kernelopt PATH…` | Measures the models in these files or folders. |
| `/kernelopt FULL_SHA [PATH…]` | The same, if the head is this commit. A fork needs this form. |
| `/kernelopt compete [FULL_SHA] [PATH…]` | The same, with `library-calls: compete` for once. |
| `/kernelopt status` | Says where this pull request stands. |
| `/kernelopt cancel` | Stops the run in flight, and any that wait. |
| `/kernelopt help` | Shows this table. |

Commands need write permission."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    verb: Literal["run", "help", "status", "cancel", "malformed"]
    sha: str | None = None
    paths: tuple[str, ...] = ()
    competes: bool = False  # this run has `library-calls: compete`, whatever the config says

    KEY_FIELDS = "verb sha paths"


def parse(comment: str) -> Command | None:
    """Return the command in a comment's first line. A quoted command is not one."""
    line = comment.partition("\n")[0]
    if not line.startswith(PREFIX) or line.split(maxsplit=1)[0] != PREFIX:
        return None
    if len(line) > MAX_LENGTH:
        return Command("malformed")
    try:
        words = [word.strip("`") for word in shlex.split(line)[1:]]
    except ValueError as error:
        log.debug("the command is malformed: %s", error)
        return Command("malformed")
    # The reply to a fork's pull request offers `/kernelopt FULL_SHA`, so the word may follow that.
    place = int(bool(words and FULL_SHA.fullmatch(words[0].lower())))
    if competes := words[place : place + 1] == ["compete"]:
        del words[place]
    match words:
        case [("help" | "status" | "cancel") as verb, *extra]:
            return Command("malformed" if extra or competes else verb)
        case [sha, *paths] if FULL_SHA.fullmatch(sha.lower()):
            return Command("run", sha.lower(), tuple(paths), competes)
    return Command("run", paths=tuple(words), competes=competes)

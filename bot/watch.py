"""Stops a run that nobody wants any more.

It asks GitHub rather than wait to be told: on a single runner, the job for a push or for
`/kernelopt cancel` cannot start until this one ends.
"""

import logging
import math
import time

from kernelopt.bot import commands
from kernelopt.bot.events import Event
from kernelopt.bot.github import GitHub
from kernelopt.bot.resources import Comment, Pull, seconds
from kernelopt.engine.errors import CouldNotRun

# Two requests each time, which is about a third of what a workflow's token may make in an hour.
POLL_S = 20.0

log = logging.getLogger(__name__)


class Stopped(Exception):
    """Not a KerneloptError, which the engine would take for one target's failure."""


class Superseded(Stopped):
    pass


class Cancelled(Stopped):
    pass


class Watch:
    def __init__(self, github: GitHub, event: Event, sha: str) -> None:
        self._github = github
        self._event = event
        self._sha = sha
        self._looked = time.monotonic()

    def check(self) -> Pull:
        """The pull request as it is now, if the run is still wanted."""
        pull = self._github.pull(self._event.number)
        if pull.is_abandoned or pull.tip != self._sha:
            change = "was pushed to" if pull.is_open else "was merged or closed"
            raise Superseded(f"Superseded: the pull request {change} during the run")
        if self.is_cancelled():
            raise Cancelled("Cancelled")
        return pull

    def is_cancelled(self) -> bool:
        return any(map(self._cancels, self._github.comments(self._event.number, self._event.at)))

    def tick(self) -> None:
        """Cheap enough to call at every line of progress. An outage does not end the run."""
        if time.monotonic() - self._looked < POLL_S:
            return
        try:
            with self._github.api.without_retries():
                self.check()
        except CouldNotRun as error:
            log.warning("%s", error)
        self._looked = time.monotonic()

    def _cancels(self, comment: Comment) -> bool:
        # Times are in whole seconds. Between comments, the id breaks a tie.
        asked = (seconds(self._event.at), self._event.comment_id or math.inf)
        return (
            commands.parse(comment.body) == commands.Command("cancel")
            and (seconds(comment.created_at), comment.id) > asked
            and self._github.can_write(comment.user)
        )

"""Stops a run that was cancelled, or superseded by a push.

It polls GitHub and does not wait for an event: on a single runner, the job for a push or for
`/kernelopt cancel` cannot start until this one ends.
"""

import logging
import math
import time

from kernelopt.bot import commands
from kernelopt.bot.events import Event
from kernelopt.bot.github.api import RateLimited
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import Pull, parse_time
from kernelopt.engine.core.errors import CouldNotRun

# One conditional request each time, which is free of charge while nothing changes.
POLL_S = 30.0

log = logging.getLogger(__name__)


class Stopped(Exception):
    """The run is no longer wanted. The engine would blame a KerneloptError on one target."""

    def __init__(self, title: str, *, cancelled: bool = False) -> None:
        super().__init__(title)
        self.cancelled = cancelled


class Watcher:
    def __init__(self, github: GitHub, event: Event, sha: str) -> None:
        self._github = github
        self._event = event
        self._sha = sha
        self._next_poll = time.monotonic() + POLL_S
        self._polled: Pull | None = None

    def check(self, last_seen: Pull | None = None) -> Pull:
        """Return the pull request as it is now, or raise `Stopped`."""
        pull = self._github.get_pull(self._event.number)
        if pull.is_abandoned or pull.tip != self._sha:
            change = "was pushed to" if pull.is_open else "was merged or closed"
            raise Stopped(f"Superseded: the pull request {change} during the run")
        if pull != last_seen and self.is_cancelled():  # a new comment changes it too
            raise Stopped("Cancelled", cancelled=True)
        return pull

    def is_cancelled(self) -> bool:
        # Times are in whole seconds. Between comments, the id breaks a tie.
        asked = (parse_time(self._event.at), self._event.comment_id or math.inf)
        return any(
            commands.parse(comment.body) == commands.Command("cancel")
            and (parse_time(comment.created_at), comment.id) > asked
            and self._github.can_write(comment.user)
            for comment in self._github.list_comments(self._event.number, self._event.at)
        )

    def poll(self) -> None:
        """Check at most every `POLL_S` seconds. An outage does not end the run."""
        if time.monotonic() < self._next_poll:
            return
        pause_s = POLL_S
        try:
            with self._github.api.limit_wait(0):
                self._polled = self.check(self._polled)
        except CouldNotRun as error:
            log.warning("%s", error)
            if isinstance(error, RateLimited):
                pause_s = max(pause_s, error.wait_s)
        self._next_poll = time.monotonic() + pause_s

"""Cleans up after events that started no workflow, and after dead runners, for the Action.

GitHub starts no workflow for a pull request with a merge conflict, not even when it is closed. And
a runner that dies cannot take its "Running" back.
"""

import contextlib
import itertools
import logging
import re
import time
from collections.abc import Iterator

from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import format_time, parse_time
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.branch import BRANCH_PREFIX
from kernelopt.bot.publish.conversation import Conversation, format_lead, is_ours
from kernelopt.bot.publish.follow_up import FollowUp
from kernelopt.bot.publish.markers import Sticky
from kernelopt.engine.core import temporary
from kernelopt.engine.core.errors import KerneloptError

DEAD_AFTER_S = 24 * 3600  # a workflow's token lasts no longer

_LOOK_BACK_S = 15 * 24 * 3600  # so that one weekly check may be missed
_RECENT_COMMENTS = 2000

log = logging.getLogger(__name__)


def close_orphans(github: GitHub) -> None:
    """Close the follow-ups of sources that were closed lately. This takes about one request."""
    with _best_effort(github), temporary.folder() as folder:
        remote = Remote(github, folder, shallow=True)
        if numbers := _list_sources(github, remote):
            for source in github.list_recently_closed():
                if source.number in numbers and source.is_abandoned:
                    FollowUp(github, remote, source).clean_up("was closed")


def sweep_all(github: GitHub) -> None:
    """Look at every follow-up, and at every comment that has said "Running" for too long."""
    with _best_effort(github):
        _end_dead_runs(github)
    with _best_effort(github), temporary.folder() as folder:
        remote = Remote(github, folder, shallow=True)
        for number in _list_sources(github, remote):
            with _best_effort(github):
                _catch_up(github, remote, number)


def _catch_up(github: GitHub, remote: Remote, number: int) -> None:
    source, conversation = github.get_pull(number), Conversation(github, number)
    if source.is_abandoned:
        FollowUp(github, remote, source).clean_up("was closed")
    elif source.is_open and (state := conversation.read_state()) and state.sha != source.tip:
        FollowUp(github, remote, source).warn_if_outdated()


def _end_dead_runs(github: GitHub) -> None:
    now = time.time()
    comments = github.list_recent_comments(format_time(now - _LOOK_BACK_S))
    # As a list, since an edit moves a comment to another page.
    for comment in list(itertools.islice(comments, _RECENT_COMMENTS)):
        is_old = parse_time(comment.updated_at or comment.created_at) < now - DEAD_AFTER_S
        state = markers.read(Sticky, comment.body) if is_old and is_ours(github, comment) else None
        if state and (state.phase, state.gpu) == ("running", github.gpu):
            text = format_lead(state.sha, "Interrupted", "Comment `/kernelopt` to run it again.")
            ended = Sticky(state.sha, "unsettled", state.gpu)
            github.edit_comment(comment, markers.mark(ended, text))
            for check in github.list_checks(state.sha):
                if check.status != "completed":
                    github.finish_check(check, "cancelled", "Interrupted", text)


def _list_sources(github: GitHub, remote: Remote) -> list[int]:
    """Return the pull requests that have a follow-up branch. Git has no rate limit to spend."""
    pattern = re.compile(re.escape(BRANCH_PREFIX) + github.qualify_branch(r"pr-(\d+)"))
    matches = map(pattern.fullmatch, remote.list_branches(f"{BRANCH_PREFIX}pr-*"))
    return [int(match[1]) for match in matches if match]


@contextlib.contextmanager
def _best_effort(github: GitHub) -> Iterator[None]:
    """Neither wait for GitHub nor fail, since the job was started for something else."""
    try:
        with github.api.limit_wait(0):
            yield
    except (KerneloptError, OSError) as error:
        log.warning("could not tidy up after earlier jobs: %s", error)

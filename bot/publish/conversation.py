"""Writes the bot's comments on a pull request: one sticky comment, and answers to commands."""

from collections.abc import Callable
from dataclasses import replace

from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import Comment
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.markers import M, Phase, Reply, Sticky
from kernelopt.engine.report.text import fence, shorten


def format_lead(sha: str, verdict: str, note: str = "") -> str:
    """Return the first paragraph of the sticky comment, which `/kernelopt status` repeats."""
    return f"**kernelopt** on {sha}: {verdict}. {note}".rstrip()


def append_error(text: str, error: Exception) -> str:
    return f"{text}\n\n{fence(shorten(str(error), 2000))}"


def is_ours(github: GitHub, comment: Comment) -> bool:
    """Return whether an App or a writer marked the comment. Anyone else can paste a marker."""
    user = comment.user
    return bool(
        markers.is_marked(comment.body) and user and (user.is_bot or github.can_write(user))
    )


class Conversation:
    def __init__(self, github: GitHub, number: int) -> None:
        self._github = github
        self._number = number

    def list_all_stickies(self) -> list[Comment]:
        """Return the sticky comments of every kind of GPU. The other methods see only ours."""
        return self._find(Sticky, lambda _: True)

    def read_state(self) -> Sticky | None:
        states = (markers.read(Sticky, comment.body) for comment in self._find_stickies())
        return next((replace(state, gpu="") for state in states if state), None)

    def set_sticky(self, state: Sticky, text: str) -> None:
        gpu = self._github.gpu
        text = f"`{gpu}` · {text}" if gpu else text
        self._upsert(markers.mark(replace(state, gpu=gpu), text), self._find_stickies)

    def say(self, sha: str, phase: Phase, verdict: str, note: str = "") -> None:
        self.set_sticky(Sticky(sha, phase), format_lead(sha, verdict, note))

    def reply(self, comment_id: int, text: str) -> None:
        marker = Reply(comment_id)
        self._upsert(markers.mark(marker, text), lambda: self._find(Reply, marker.__eq__))

    def _find_stickies(self) -> list[Comment]:
        return self._find(Sticky, lambda state: state.gpu == self._github.gpu)

    def _upsert(self, body: str, find: Callable[[], list[Comment]]) -> None:
        """Leave exactly one of the comments that `find` returns, and set its text to `body`."""
        comments = find()
        if not comments:
            created = self._github.create_comment(self._number, body)
            # Another runner may have done the same just now. Both keep the older comment.
            comments = find() or [created]
        if comments[0].body != body:
            self._github.edit_comment(comments[0], body)
        for duplicate in comments[1:]:
            self._github.delete_comment(duplicate)

    def _find(self, kind: type[M], wanted: Callable[[M], bool]) -> list[Comment]:
        return [
            comment
            for comment in self._github.list_comments(self._number)
            if is_ours(self._github, comment)
            and (marker := markers.read(kind, comment.body))
            and wanted(marker)
        ]

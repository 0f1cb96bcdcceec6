"""The bot's comments on a source pull request: one sticky comment, and answers to commands."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import Comment
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.markers import Marker, Reply, Sticky
from kernelopt.engine.report.text import fence, shorten

M = TypeVar("M", bound=Marker)


def sentence(sha: str, verdict: str, note: str = "") -> str:
    """The first paragraph of the sticky comment, which `/kernelopt status` repeats."""
    return f"**kernelopt** on {sha}: {verdict}. {note}".rstrip()


def with_error(text: str, error: Exception) -> str:
    return f"{text}\n\n{fence(shorten(str(error), 2000))}"


def is_ours(github: GitHub, comment: Comment) -> bool:
    """Anyone can paste a marker. It counts from an App, or from someone who may push."""
    user = comment.user
    return bool(
        markers.is_marked(comment.body) and user and (user.is_bot or github.can_write(user))
    )


class Conversation:
    def __init__(self, github: GitHub, number: int) -> None:
        self._github = github
        self._number = number

    def all_stickies(self) -> list[Comment]:
        """Return the sticky comments of every kind of GPU. The other methods see only ours."""
        return self._ours(Sticky, lambda _: True)

    def state(self) -> Sticky | None:
        states = (markers.read(Sticky, comment.body) for comment in self._stickies())
        return next((replace(state, gpu="") for state in states if state), None)

    def set_sticky(self, state: Sticky, text: str) -> None:
        gpu = self._github.gpu
        text = f"`{gpu}` · {text}" if gpu else text
        self._put(markers.mark(replace(state, gpu=gpu), text), self._stickies)

    def reply(self, comment_id: int, text: str) -> None:
        marker = Reply(comment_id)
        self._put(markers.mark(marker, text), lambda: self._ours(Reply, marker.__eq__))

    def _stickies(self) -> list[Comment]:
        return self._ours(Sticky, lambda state: state.gpu == self._github.gpu)

    def _put(self, body: str, find: Callable[[], list[Comment]]) -> None:
        """Leaves exactly one of the comments that `find` gives, and makes it say `body`."""
        comments = find()
        if not comments:
            created = self._github.create_comment(self._number, body)
            # Another runner may have done the same just now. Both keep the older comment.
            comments = find() or [created]
        if comments[0].body != body:
            self._github.edit_comment(comments[0], body)
        for double in comments[1:]:
            self._github.delete_comment(double)

    def _ours(self, kind: type[M], wanted: Callable[[M], bool]) -> list[Comment]:
        return [
            comment
            for comment in self._github.comments(self._number)
            if is_ours(self._github, comment)
            and (marker := markers.read(kind, comment.body))
            and wanted(marker)
        ]

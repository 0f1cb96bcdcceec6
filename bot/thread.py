"""The bot's comments on a source pull request: one sticky comment, and answers to commands."""

from collections.abc import Callable
from typing import TypeVar

from kernelopt.bot import markers
from kernelopt.bot.github import GitHub
from kernelopt.bot.markers import Marker, Reply, Sticky
from kernelopt.bot.resources import Comment
from kernelopt.engine.report.text import fenced, shorten

M = TypeVar("M", bound=Marker)


def sentence(sha: str, verdict: str, note: str = "") -> str:
    """The first paragraph of the sticky comment, which `/kernelopt status` repeats."""
    return f"**kernelopt** on {sha}: {verdict}. {note}".rstrip()


def with_error(text: str, error: Exception) -> str:
    return f"{text}\n\n{fenced(shorten(str(error), 2000))}"


class Thread:
    def __init__(self, github: GitHub, number: int) -> None:
        self._github = github
        self._number = number

    def sticky(self) -> Comment | None:
        return next(iter(self._ours(Sticky, lambda _: True)), None)

    def state(self) -> Sticky | None:
        comment = self.sticky()
        return markers.read(Sticky, comment.body) if comment else None

    def set_sticky(self, state: Sticky, text: str) -> None:
        self._put(markers.mark(state, text), lambda: self._ours(Sticky, lambda _: True))

    def reply(self, comment_id: int, text: str) -> None:
        marker = Reply(comment_id)
        self._put(markers.mark(marker, text), lambda: self._ours(Reply, marker.__eq__))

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
        """Anyone can paste a marker. It counts from an App, or from someone who may push."""
        return [
            comment
            for comment in self._github.comments(self._number)
            if markers.is_marked(comment.body)
            and comment.user
            and (comment.user.is_bot or self._github.can_write(comment.user))
            and (marker := markers.read(kind, comment.body))
            and wanted(marker)
        ]

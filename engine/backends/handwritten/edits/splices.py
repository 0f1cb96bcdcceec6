"""Changes parts of a user's file, and leaves every other byte as it was."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from kernelopt.engine.core import syntax


@functools.lru_cache(maxsize=8)
def parse(source: str) -> ast.Module:
    return ast.parse(source.encode())


@dataclass(frozen=True, order=True)
class Splice:
    start: int  # in bytes, as `ast` counts columns
    end: int
    text: str


class File:
    """A file is source text with the byte positions of its syntax. Its edits are splices."""

    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self._bytes = source.encode()
        self.lines = self._bytes.splitlines(keepends=True)
        self.newline = "\r\n" if self.lines and self.lines[0].endswith(b"\r\n") else "\n"

    def _offset(self, line: int) -> int:
        mark = 3 if line == 1 and self.source.startswith("\ufeff") else 0
        return mark + sum(map(len, self.lines[: line - 1]))

    def _span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        start, last = self._offset(node.lineno), node.end_lineno or 0
        if isinstance(node, ast.stmt):
            return start, self._offset(last + 1)
        return start + node.col_offset, self._offset(last) + (node.end_col_offset or 0)

    def read(self, node: ast.expr | ast.stmt) -> str:
        """Return an expression's text, or a statement's whole lines without its decorators."""
        return self._bytes[slice(*self._span(node))].decode()

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Splice:
        """Replace the text that `read` returns."""
        return Splice(*self._span(node), text)

    def insert_above(self, node: ast.stmt, text: str) -> Splice:
        """Insert text above a statement, and above the comments that belong to it."""
        line = syntax.first_line(node)
        # A line of a string may look like a comment.
        constants = (n for n in ast.walk(self.tree) if isinstance(n, ast.Constant))
        floor = max((n.end_lineno or 0 for n in constants if n.lineno < line), default=0)
        while line - 1 > max(floor, 2) and self.lines[line - 2].lstrip().startswith(b"#"):
            line -= 1
        return self.insert_before(line, text)

    def delete(self, node: ast.stmt, comments: int = 0) -> Splice:
        """Delete a definition, that many lines above it, and the blank lines on one side."""
        first, last = syntax.first_line(node) - comments, node.end_lineno or 0
        while last < len(self.lines) and not self.lines[last].strip():
            last += 1
        while last == len(self.lines) and first > 1 and not self.lines[first - 2].strip():
            first -= 1
        return self.delete_lines(first, last)

    def delete_lines(self, first: int, last: int) -> Splice:
        return Splice(self._offset(first), self._offset(last + 1), "")

    def insert_before(self, line: int, text: str) -> Splice:
        if line > len(self.lines) and not self.lines[-1].endswith(b"\n"):
            text = "\n" + text
        return Splice(self._offset(line), self._offset(line), text.replace("\n", self.newline))

    def apply(self, splices: Sequence[Splice]) -> str:
        content = self._bytes
        # Those at one place keep their order, but imports go first.
        order = sorted(splices, key=lambda s: (s.start, s.end, not s.text.startswith("import ")))
        for splice in reversed(order):
            content = content[: splice.start] + splice.text.encode() + content[splice.end :]
        return content.decode()

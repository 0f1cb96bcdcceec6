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

    def offset(self, line: int) -> int:
        mark = 3 if line == 1 and self.source.startswith("\ufeff") else 0
        return mark + sum(map(len, self.lines[: line - 1]))

    def span(self, node: ast.expr) -> tuple[int, int]:
        end = self.offset(node.end_lineno or 0) + (node.end_col_offset or 0)
        return self.offset(node.lineno) + node.col_offset, end

    def text(self, start: int, end: int) -> str:
        return self._bytes[start:end].decode()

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
        return self.replace_lines(first, last, "")

    def replace_lines(self, first: int, last: int, text: str) -> Splice:
        return Splice(self.offset(first), self.offset(last + 1), text)

    def read_lines(self, first: int, last: int) -> str:
        return self.text(self.offset(first), self.offset(last + 1))

    def insert_before(self, line: int, text: str) -> Splice:
        if line > len(self.lines) and not self.lines[-1].endswith(b"\n"):
            text = "\n" + text
        return Splice(self.offset(line), self.offset(line), text.replace("\n", self.newline))

    def apply(self, splices: Sequence[Splice]) -> str:
        content = self._bytes
        # Those at one place keep their order, but imports go first.
        order = sorted(splices, key=lambda s: (s.start, s.end, not s.text.startswith("import ")))
        for splice in reversed(order):
            content = content[: splice.start] + splice.text.encode() + content[splice.end :]
        return content.decode()

"""Finds the changed line that accounts for what another line of the head does."""

import ast
import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeGuard

from kernelopt.engine.core.comparison_protocol import Stack
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.store.checkout import Checkout

MAX_FILE_BYTES = 1 << 20  # a larger file counts as unchanged, since a diff of it may take minutes

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Changes:
    """These are the differences between two checkouts. Every place is written as FILE:LINE."""

    def __init__(self, base: Checkout, head: Checkout) -> None:
        self._open = functools.cache(lambda path: _File(_read(base, path), _read(head, path)))
        self._blame = functools.cache(self._find_blame)

    def move(self, stack: Stack) -> Stack:
        """Return where the lines of a stack in the base are in the head."""
        return tuple(f"{path}:{self._open(path).move(line)}" for path, line in _split(stack))

    def name_function(self, source: str) -> str:
        """Return the function that holds a line of the head, such as Attention.forward."""
        scopes = (it for path, line in _split((source,)) for it in self._open(path).enclose(line))
        return ".".join(
            it.name for it in scopes if _is_function(it) or isinstance(it, ast.ClassDef)
        )

    def find_changed(self, stack: Stack) -> str | None:
        """Return the innermost line of a stack that the change touched."""
        changed = ((path, line) for path, line in _split(stack) if line in self._open(path).changed)
        return next((f"{path}:{line}" for path, line in changed), None)

    def list_hunk(self, source: str) -> list[str]:
        """Return the run of changed lines that this one is in."""
        hunks = ((path, self._open(path).find_hunk(line)) for path, line in _split((source,)))
        return [f"{path}:{line}" for path, hunk in hunks for line in hunk]

    def find_first(self, path: str) -> str:
        """Return a file's first changed line, or else its first line."""
        return f"{path}:{min(self._open(path).changed, default=1)}"

    def blame(self, stack: Stack) -> str:
        """Return a changed line that the stack has or depends on, or else its innermost line."""
        return self._blame(stack)

    def _find_blame(self, stack: Stack) -> str:
        if changed := self.find_changed(stack):
            return changed
        for path, line in _split(stack):
            if found := self._open(path).trace_back(line):
                return f"{path}:{found}"
        return next(iter(stack), "")


def _split(stack: Stack) -> Iterator[tuple[str, int]]:
    parts = (source.rpartition(":") for source in stack)
    return ((path, int(line)) for path, _, line in parts if line.isdecimal())


def _read(checkout: Checkout, path: str) -> bytes:
    with ignoring(f"reading {path}", BadInput, OSError, ValueError):
        content = checkout.read(path) or b""
        return content if len(content) <= MAX_FILE_BYTES else b""
    return b""


class _File:
    def __init__(self, base: bytes, head: bytes) -> None:
        old, new = ([line.strip() for line in text.splitlines()] for text in (base, head))
        self._opcodes = difflib.SequenceMatcher(None, old, new).get_opcodes()
        self.changed: set[int] = set()
        for tag, old_start, old_stop, start, stop in self._opcodes:
            if tag == "delete" and any(map(_is_code, old[old_start:old_stop])):
                self.changed.add(start + 1)  # the line that now follows
            elif tag != "equal":
                self.changed.update(at + 1 for at in range(start, stop) if _is_code(new[at]))
        self._tree = ast.Module([], [])
        with ignoring("parsing a changed file", SyntaxError, ValueError, RecursionError):
            self._tree = ast.parse(head)

    def move(self, line: int) -> int:
        for _, old_start, old_stop, start, stop in self._opcodes:
            if old_start < line <= old_stop:
                return max(start + 1, min(stop, start + line - old_start))
        return line

    def find_hunk(self, line: int) -> range:
        hunks = (range(a + 1, b + 1) for tag, _, _, a, b in self._opcodes if tag != "equal")
        return next((hunk for hunk in hunks if line in hunk), range(0))

    def enclose(self, line: int) -> list[ast.stmt]:
        """Return the statements that hold a line, outermost first."""
        statements = (node for node in ast.walk(self._tree) if isinstance(node, ast.stmt))
        return [node for node in statements if line in _span(node)]

    def trace_back(self, line: int) -> int | None:
        """Return the nearest changed line that computes something which this line reads."""
        if not self.changed or not (holders := self.enclose(line)):
            return None
        *blocks, statement = holders
        # A function's first line stands for all of it, as for a kernel.
        own = _span(statement) if _is_function(statement) else _header(statement)
        around = [_header(it) for it in reversed(blocks) if isinstance(it, (ast.With, ast.For))]
        for lines in (own, *around):
            if found := self.changed.intersection(lines):
                return min(found)
        wanted = _list_names(statement, own, ast.Load)
        for earlier, lines in self._list_earlier(blocks, statement):
            if wanted & _list_names(earlier, lines, ast.Store):
                if found := self.changed.intersection(lines):
                    return min(found)
                wanted |= _list_names(earlier, lines, ast.Load)
        return None

    def _list_earlier(
        self, blocks: Sequence[ast.stmt], statement: ast.stmt
    ) -> Iterator[tuple[ast.stmt, range]]:
        """Yield what ran before, latest first: in its function, in `__init__`, and in the file."""
        classes = [it for it in blocks if isinstance(it, ast.ClassDef)]
        inits = [it for c in classes for it in c.body if getattr(it, "name", "") == "__init__"]
        for function in (*filter(_is_function, reversed(blocks)), *inits):
            inner = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
            for node in sorted(inner, key=lambda node: -node.lineno):
                if node.lineno < statement.lineno or function not in blocks:
                    yield node, _header(node)
        for node in reversed(self._tree.body):
            if node not in blocks and not isinstance(node, ast.ClassDef):
                yield node, _span(node)


def _is_code(line: bytes) -> bool:
    return bool(line) and not line.startswith(b"#")


def _is_function(node: ast.AST) -> TypeGuard[Function]:
    return isinstance(node, Function)


def _is_variable(node: ast.AST) -> TypeGuard[ast.Name | ast.Attribute]:
    """Pass over an attribute of any other expression, which may be too deep to unparse."""
    return isinstance(node.value if isinstance(node, ast.Attribute) else node, ast.Name)


def _span(node: ast.stmt) -> range:
    first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def _header(node: ast.stmt) -> range:
    """Return a statement's lines without those of its body."""
    span, body = _span(node), getattr(node, "body", None)
    return range(span.start, max(node.lineno + 1, _span(body[0]).start)) if body else span


def _list_names(node: ast.stmt, lines: range, context: type[ast.expr_context]) -> set[str]:
    """Return the variables and the attributes of `self` that these lines of it load or store."""
    if context is ast.Store and _is_function(node):
        parameters = {it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)}
        return {node.name} if lines == _span(node) else parameters - {"self"}
    names = filter(_is_variable, ast.walk(node))
    used = (it for it in names if it.lineno in lines and isinstance(it.ctx, context))
    return {ast.unparse(it) for it in used} - {"self"}

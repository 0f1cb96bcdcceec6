"""Puts the activation among a module's imports, where isort and ruff leave it."""

import ast
import itertools
import re
import sys
from collections.abc import Iterator
from enum import IntEnum
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.replacements.activation import statements
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.store.checkout import Checkout

DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
PINNED = "  # isort: skip"
MAX_LINE_LENGTH = 88

_CONFIGS = ("pyproject.toml", "setup.cfg", "tox.ini", ".isort.cfg", "ruff.toml", ".ruff.toml")
# Settings of isort and ruff under which the order is not the default one.
_CUSTOM_ORDER = re.compile(
    rb"(?m)^\s*(?:[\w.]+\.)?(known[-_]|force[-_]|forced[-_]|no[-_](lines|sections)|section|"
    rb"default[-_]section|length[-_]sort|from[-_]first|lines[-_]between|src\b|src_paths|extend\s*=|"
    rb"relative-imports|reverse_|case[-_]sensitive|import[-_]heading|profile(?!\W*black))"
)
_HEADER = re.compile(rb"#!|#.*coding[:=]")

Import = ast.Import | ast.ImportFrom


class _Section(IntEnum):
    FUTURE = 0
    STANDARD = 1
    THIRD_PARTY = 2
    FIRST_PARTY = 3
    LOCAL = 4


def list_imports(tree: ast.Module) -> list[Import]:
    """Return the imports that always run, before anything is defined."""
    head = itertools.takewhile(lambda node: not isinstance(node, DEFINITIONS), tree.body)
    return [node for node in head if isinstance(node, Import)]


def add_activation(
    checkout: Checkout, module: PurePosixPath, source: bytes, statement: str
) -> bytes:
    """Add the statement so that `remove_activation` gives back the same bytes."""
    text, [node] = _Module(checkout, module, source), ast.parse(statement).body
    edits = text.add_import(node) if isinstance(node, Import) else text.add_last(statement)
    for edited in edits:  # the first one is the tidiest, and odd layouts need a later one
        if statements.is_activated(edited) and statements.remove_activation(edited) == source:
            return edited
    raise BadInput(f"{module} has no line of its own for an import")


class _Module:
    def __init__(self, checkout: Checkout, path: PurePosixPath, source: bytes) -> None:
        self._checkout, self._path, self._tree = checkout, path, ast.parse(source)
        self._mark, self._lines = statements.split_lines(source)
        self._newline = next(iter(re.findall(rb"\r\n|\n|\r", source)), b"\n")
        imports = list_imports(self._tree)
        # The last run of imports comes after any settings, such as of `os.environ` or `sys.path`.
        self._block = imports[-1:]
        for node in reversed(imports[:-1]):
            if self._tree.body.index(node) + 1 == self._tree.body.index(self._block[0]):
                self._block.insert(0, node)

    def add_import(self, ours: Import) -> Iterator[bytes]:
        is_late = any(b"E402" in self._lines[node.lineno - 1] for node in self._block)
        line = f"{ast.unparse(ours)}  # noqa: {'E402, ' * is_late}F401"
        if self._is_order_known(ours) and len(line) < MAX_LINE_LENGTH - 8:  # isort's own is 79
            yield from self._add_sorted(ours, line) if self._block else self.add_last(line)
        if len(line + PINNED) > MAX_LINE_LENGTH:
            line = f"{line.replace('F401', 'E501, F401')}  # fmt: skip"
        yield from self.add_last(line + PINNED)

    def _add_sorted(self, ours: Import, line: str) -> Iterator[bytes]:
        rank = self._rank(ours)
        earlier = [node for node in self._block if self._rank(node) < rank]
        later = self._block[self._block.index(earlier[-1]) + 1 :] if earlier else self._block
        joins_later = later and self._rank(later[0])[0] == rank[0]
        if earlier and self._rank(earlier[-1])[0] == rank[0]:
            yield self._insert(earlier[-1].end_lineno or 0, line)
        elif earlier and not joins_later:
            yield self._insert(earlier[-1].end_lineno or 0, "", line)
            yield self._insert(earlier[-1].end_lineno or 0, line)
        elif (at := later[0].lineno - 1) == self._skip_comments(at):  # or it would take a comment
            yield self._insert(at, line, *[""] * (not joins_later))

    def add_last(self, text: str) -> Iterator[bytes]:
        """Add a paragraph after the imports, or else after the docstring, or else at the top."""
        body = self._tree.body
        if before := self._block or body[: ast.get_docstring(self._tree) is not None]:
            at = before[-1].end_lineno or 0
            yield self._insert(at, "", text)
            yield self._insert(at, text)
        elif body:
            first = min(node.lineno for node in (body[0], *getattr(body[0], "decorator_list", ())))
            blanks = [""] * (1 + isinstance(body[0], DEFINITIONS))
            yield self._insert(self._skip_comments(first - 1), text, *blanks)
        yield self._insert(len(self._lines), text)
        yield self._insert(len(self._lines), "", text)

    def _skip_comments(self, at: int) -> int:
        """Return the first line of the comment above this line. A shebang or a coding is none."""
        while at and self._lines[at - 1].startswith(b"#"):
            if at <= 2 and _HEADER.match(self._lines[at - 1]):
                break
            at -= 1
        return at

    def _insert(self, at: int, *paragraphs: str) -> bytes:
        added = "\n".join(paragraphs).encode().replace(b"\n", self._newline)
        before, after = b"".join(self._lines[:at]), b"".join(self._lines[at:])
        if before and not before.endswith((b"\n", b"\r")):
            return self._mark + before + self._newline + added
        return self._mark + before + added + self._newline + after

    def _rank(self, node: Import) -> tuple[_Section, bool, int, str]:
        if isinstance(node, ast.Import):
            return self._classify(node.names[0].name), False, 0, node.names[0].name.lower()
        section = _Section.LOCAL if node.level else self._classify(node.module or "")
        return section, True, -node.level, (node.module or "").lower()

    def _classify(self, name: str) -> _Section:
        """Return the section by the sorters' defaults, which look in the root and in `src`."""
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names:
            return _Section.FUTURE if top == "__future__" else _Section.STANDARD
        roots = (self._checkout.root, self._checkout.root / "src")
        if top == FOLDER and self._checkout.root / self._path.parent in roots:
            return _Section.FIRST_PARTY
        exists = any((root / top).is_dir() or (root / f"{top}.py").is_file() for root in roots)
        return _Section.FIRST_PARTY if exists else _Section.THIRD_PARTY

    def _is_order_known(self, ours: Import) -> bool:
        """Tell whether every sorter gives it one place, on a line of its own."""
        rank = self._rank(ours)
        if rank[0] == _Section.THIRD_PARTY or rank in map(self._rank, self._block):
            return False
        for folder, name in itertools.product(self._path.parents, _CONFIGS):
            with ignoring(f"reading {name}", BadInput):
                config = self._checkout.read(str(folder / name)) or b""
                sorts = re.search(rb"isort|ruff|\[settings\]", name.encode() + config)
                if config and sorts and (_CUSTOM_ORDER.search(config) or folder.name):
                    return False
        return True

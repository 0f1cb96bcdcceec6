"""Copies the functions that guards call into a user's file, and deletes the unused ones."""

import ast
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelopt.engine.backends.handwritten.edits.splices import File
from kernelopt.engine.core import syntax

RUNTIME = Path(__file__).parents[3] / "worker" / "handwritten" / "guards.py"
_STANDARD = sys.stdlib_module_names


def install(source: str) -> str:
    """Add the helpers that are missing, and delete those that nothing calls.

    They stand above their first use, since a script may launch before its last line. A file keeps
    the copies that it has, which its fingerprints were computed with.
    """
    file, runtime = File(source), _runtime()
    ours = _definitions(runtime.tree)
    own = {name: node for name, node in _definitions(file.tree).items() if name in ours}
    others = (node for node in file.tree.body if node not in own.values())
    users = [node for node in others if syntax.find_names(node) & ours.keys()]
    imported = {n.asname or n.name for n in ast.walk(file.tree) if isinstance(n, ast.alias)}
    needed = _closure(users, ours | own) - imported
    in_place = {name for name in needed & own.keys() if own[name].lineno < users[0].lineno}
    splices = [file.delete(node) for name, node in own.items() if name not in in_place]
    texts = [
        _text(file, own[name]) if name in own else _reindent(file, _text(runtime, node))
        for name, node in ours.items()
        if name in needed - in_place
    ]
    if texts:
        splices.append(file.insert_above(users[0], "".join(f"{text}\n\n\n" for text in texts)))
    return add_import(file.apply(splices), "torch") if texts else file.apply(splices)


def add_import(source: str, module: str) -> str:
    """Import a third-party module unless the file does, where isort's defaults would put it."""
    file = File(source)
    plain = [a for node in file.tree.body if isinstance(node, ast.Import) for a in node.names]
    if module in {alias.name.partition(".")[0] for alias in plain if not alias.asname}:
        return source
    start = bool(ast.get_docstring(file.tree))
    body = [n for n in file.tree.body[start:] if getattr(n, "module", "") != "__future__"]
    head = itertools.takewhile(
        lambda node: not isinstance(node, ast.FunctionDef | ast.ClassDef), body
    )
    imports = (node for node in head if isinstance(node, (ast.Import, ast.ImportFrom)))
    others = [node for node in imports if _sort_key(node)[1].partition(".")[0] not in _STANDARD]
    if later := [node for node in others if _sort_key(node) >= (False, module)]:
        line = later[0].lineno
    else:
        line = (others[-1].end_lineno or 0) + 1 if others else syntax.first_line(body[0])
    return file.apply([file.insert_before(line, f"import {module}\n")])


def _sort_key(node: ast.stmt) -> tuple[bool, str]:
    if isinstance(node, ast.Import):
        return False, node.names[0].name.lower()
    return True, getattr(node, "module", None) or ""


@functools.cache
def _runtime() -> File:
    return File(RUNTIME.read_text(encoding="utf-8"))


def _definitions(tree: ast.Module) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                found[name] = node
    return found


def _closure(users: Iterable[ast.stmt], helpers: Mapping[str, ast.stmt]) -> set[str]:
    needed: set[str] = set()
    pending = list(users)
    while pending:
        new = (syntax.find_names(pending.pop()) & helpers.keys()) - needed
        needed |= new
        pending += [helpers[name] for name in new]
    return needed


def _text(file: File, node: ast.stmt) -> str:
    return file.read(node).replace("\r\n", "\n").rstrip()


def _reindent(file: File, text: str) -> str:
    bodies = (getattr(node, "body", [node])[0] for node in file.tree.body)
    indents = (file.lines[node.lineno - 1][: node.col_offset] for node in bodies)
    step = next((indent.decode() for indent in indents if indent.isspace()), "    ")
    return re.sub(r"(?m)^(    )+", lambda found: step * (len(found[0]) // 4), text)

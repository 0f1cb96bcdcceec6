"""Follows names through a checkout's imports, without running anything."""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring

Read = Callable[[str], bytes | None]
Dotted = tuple[str, ...]  # `a.b` is `("a", "b")`
Reference = tuple[str, Dotted]  # a file, and a name as that file spells it

_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")


def read_statements(read: Read, path: str) -> tuple[ast.stmt, ...]:
    """Return what a file runs on import, also under `if` and `try`. A broken file has nothing."""
    unreadable = (BadInput, OSError, SyntaxError, ValueError, RecursionError)
    with ignoring(f"parsing {path}", *unreadable):
        return _statements(read(path) or b"")
    return ()


@functools.lru_cache(maxsize=64)
def _statements(content: bytes) -> tuple[ast.stmt, ...]:
    def inside(node: ast.AST) -> Iterator[ast.stmt]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.If) and ast.unparse(child.test) in _MAIN_TESTS:
                yield from inside(ast.Module(child.orelse, []))
            elif isinstance(child, (ast.If, ast.Try, ast.ExceptHandler, ast.With)):
                yield from inside(child)
            elif isinstance(child, ast.stmt):
                yield child

    return tuple(inside(ast.parse(content)))


def find_origins(
    read: Read, path: str, nodes: Iterable[ast.stmt], name: Dotted
) -> Iterator[Reference]:
    """Yield where a dotted name may come from, if an import among `nodes` binds its first part."""
    for node in nodes:
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        package = tuple(filter(None, (getattr(node, "module", "") or "").split(".")))
        for alias in node.names:
            if alias.asname == name[0]:
                whole = (*package, *alias.name.split("."), *name[1:])
            elif not alias.asname and alias.name.partition(".")[0] in (name[0], "*"):
                whole = (*package, *name)
            else:
                continue
            level = getattr(node, "level", 0)
            # Imports that go round in a circle could make the name longer for ever.
            first = max(len(package), 0 if level else 1, len(whole) - len(name))
            for cut in range(first, len(whole)):
                yield from ((file, whole[cut:]) for file in _files(read, path, level, whole[:cut]))


def _files(read: Read, path: str, level: int, module: Dotted) -> list[str]:
    """Return the checkout's files that a module may be, where `path` imports it."""
    folders = list(PurePosixPath(path).parents)
    for folder in folders[level - 1 : level] if level else [*folders, PurePosixPath("src")]:
        stem = folder.joinpath(*module)
        paths = [f"{stem}.py"] * bool(module) + [str(stem / "__init__.py")]
        with ignoring(f"reading {stem}", BadInput, OSError):
            if found := [file for file in paths if read(file) is not None]:
                return found
    return []


def find_definition(read: Read, path: str, dotted: str) -> tuple[str, str]:
    """Return the file that defines what `path` calls `dotted`, and its name there."""
    pending, seen = [(path, tuple(dotted.split(".")))], set[Reference]()
    while pending:
        file, name = reference = pending.pop()
        seen.add(reference)
        nodes = read_statements(read, file)
        if any(isinstance(node, ast.FunctionDef) and (node.name,) == name for node in nodes):
            return file, name[0]
        pending += [each for each in find_origins(read, file, nodes, name) if each not in seen]
    return path, dotted.rpartition(".")[2]

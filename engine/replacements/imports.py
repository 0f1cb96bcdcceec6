"""Follows the relative imports between the files of a replacement folder."""

import ast
import posixpath
from collections.abc import Callable, Iterable, Iterator

from kernelopt.engine.core.logs import ignoring

# This reads a file by its path within the folder, and gives None for one that is missing.
Reader = Callable[[str], bytes | None]


def follow(paths: Iterable[str], read: Reader) -> set[str]:
    """Return these files, and all that importing them imports, whether it exists or not.

    An import inside a function does not count. That is how a part of the runtime stays optional.
    """
    found, waiting = set[str](), list(paths)
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imported_by(path, read(path) or b"")
    return found


def _imported_by(path: str, source: bytes) -> Iterator[str]:
    if parent := posixpath.dirname(path):
        yield f"{parent}/__init__.py"
    with ignoring(f"reading the imports of {path}", SyntaxError, ValueError, RecursionError):
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                package = posixpath.normpath(posixpath.join(parent, *[".."] * (node.level - 1)))
                for module in [node.module] if node.module else [it.name for it in node.names]:
                    yield posixpath.normpath(posixpath.join(package, *module.split("."))) + ".py"

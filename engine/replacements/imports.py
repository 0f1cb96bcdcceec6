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
            waiting += _imported_by(path, read)
    return found


def _imported_by(path: str, read: Reader) -> Iterator[str]:
    if parent := posixpath.dirname(path):
        yield f"{parent}/__init__.py"
    with ignoring(f"reading the imports of {path}", SyntaxError, ValueError, RecursionError):
        for node in ast.parse(read(path) or b"").body:
            if isinstance(node, ast.ImportFrom) and node.level:
                parts = [*[".."] * (node.level - 1), *(node.module or "").split(".")]
                module = posixpath.normpath(posixpath.join(parent, *parts))
                if node.module and read(f"{module}/__init__.py") is None:
                    yield f"{module}.py"
                else:  # from a package, the runtime imports only modules
                    yield from (posixpath.normpath(f"{module}/{it.name}.py") for it in node.names)

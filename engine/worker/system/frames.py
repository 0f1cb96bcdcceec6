"""From running code back to the user's source."""

import ast
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from kernelopt.engine.core import syntax

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def place(root: Path, file: str) -> str | None:
    """Links are not followed: a patched checkout is mostly links to the original."""
    path = Path(os.path.abspath(file))  # noqa: PTH100
    if file.startswith("<") or not path.is_relative_to(root) or "site-packages" in path.parts:
        return None
    return path.relative_to(root).as_posix()


@functools.lru_cache(maxsize=256)
def parsed(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def launcher(code: CodeType) -> tuple[str, ast.FunctionDef] | None:
    """Its name and definition, if it may launch a kernel and can be called on its own."""
    if code.co_flags & _SUSPENDS or code.co_freevars:
        return None
    tree = parsed(code.co_filename)
    for name, node in syntax.find_functions(tree):
        if (node.name, syntax.first_line(node)) == (code.co_name, code.co_firstlineno):
            return (
                (name, node)
                if syntax.find_launches(node) and syntax.find_function(tree, name)
                else None
            )
    return None


@contextlib.contextmanager
def pause_profiling() -> Iterator[None]:
    """Compilers make millions of calls."""
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)

"""Maps running code back to the user's source."""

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
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.worker.errors import is_users_file
from kernelopt.engine.worker.system import scratch_copy

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def locate(root: Path, file: str) -> str | None:
    """Return a user's file's path in the checkout. Links stay: a patched checkout is all links."""
    path = Path(os.path.abspath(file))  # noqa: PTH100
    # A command that runs in a scratch copy may still name the checkout by its absolute path.
    for tree in (root, scratch_copy.find_checkout(root)):
        if not file.startswith("<") and is_users_file(tree, path):
            return path.relative_to(tree).as_posix()
    return None


@functools.lru_cache(maxsize=256)
def parse_file(file: str) -> ast.Module:
    with ignoring(f"parsing {file}", OSError, SyntaxError, ValueError):
        return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


def find_launcher(code: CodeType) -> tuple[str, ast.FunctionDef] | None:
    """Return a function's name and definition, if it launches and can be called on its own."""
    if code.co_flags & _SUSPENDS or code.co_freevars:
        return None
    tree = parse_file(code.co_filename)
    for name, node in syntax.find_functions(tree):
        if (node.name, syntax.first_line(node)) == (code.co_name, code.co_firstlineno):
            can_replay = syntax.find_launches(node) and syntax.find_function(tree, name)
            return (name, node) if can_replay else None
    return None


@contextlib.contextmanager
def pause_profiling() -> Iterator[None]:
    """Remove the recorder's profile hook for a while, since compilers make millions of calls."""
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)

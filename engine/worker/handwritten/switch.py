"""Switches off the edits of Triton launches, so that they run as their author wrote them."""

import contextlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from kernelopt.engine.core import syntax


def _never(*arguments: object, **keywords: object) -> bool:
    return False


def disable(scopes: Iterable[dict[str, Any]]) -> dict[FunctionType, CodeType]:
    """Make each guard in these globals answer False, and return the code that it had."""
    guards = {
        value: value.__code__
        for scope in scopes
        for name, value in list(scope.items())
        if isinstance(value, FunctionType) and syntax.is_guard(name) and not value.__closure__
    }
    for guard in guards:
        guard.__code__ = _never.__code__
    return guards


@contextlib.contextmanager
def suspend(scopes: Iterable[dict[str, Any]]) -> Iterator[None]:
    guards = disable(scopes)
    try:
        yield
    finally:
        for guard, code in guards.items():
            guard.__code__ = code

"""Finds what a guard must compare to let through no launch but the one that was verified."""

import ast
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
import triton.language as tl

from kernelopt.engine.core import syntax
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Overlap
from kernelopt.engine.worker.compat import tree_leaves
from kernelopt.engine.worker.handwritten.guards import _kernelopt_fingerprint, _kernelopt_overlap


class Uneditable(Exception):
    """A launch cannot be edited safely. The message tells the user why."""


def read_arguments(
    frame: FrameType, launch: ast.Call, flags: set[str], kernel: Any
) -> Iterator[tuple[str, object]]:
    """Yield the source text and the value of all that the kernel is given."""
    callee, grid = (syntax.strip_edits(part, flags) for part in syntax.split_launch(launch))
    scope = {**frame.f_globals, **frame.f_locals}
    for node in (*launch.args, *(keyword.value for keyword in launch.keywords), grid):
        is_starred = isinstance(node, ast.Starred)
        node = node.value if isinstance(node, ast.Starred) else node
        node = _strip_contiguous(syntax.strip_edits(node, flags))
        text = ast.unparse(node)
        if isinstance(node, ast.Constant) or text == "{}":
            continue
        if node is grid and isinstance(node, ast.Lambda):
            continue
        if not syntax.is_pure(node):
            raise Uneditable(f"a guard would have to compute `{text}` again: give it a name first")
        if not (callable(value := eval(text, scope)) and node is grid):
            yield text, tuple(value) if is_starred and isinstance(value, (tuple, list)) else value
    if syntax.find_names(callee) & {*frame.f_locals} or not syntax.is_pure(callee):
        names = [name for name, value in frame.f_globals.items() if value is kernel]
        if not names or not syntax.is_pure(callee):
            raise Uneditable(f"`{ast.unparse(callee)}` may be another kernel in another call")
        yield f"({ast.unparse(callee)}) is {names[0]}", True


def read_grid_variables(
    frame: FrameType, launcher: ast.FunctionDef, launch: ast.Call, grid: Any
) -> dict[str, object] | None:
    """Return the variables that a callable grid reads, or None if no guard can pin it down."""
    written = syntax.strip_edits(syntax.split_launch(launch)[1], syntax.find_guard_flags(launcher))
    if not isinstance(grid, FunctionType) or grid.__defaults__:
        return None
    is_ours, names = grid.__code__ in frame.f_code.co_consts, grid.__code__.co_freevars
    if isinstance(written, ast.Name):
        is_fixed = syntax.count_bindings(launcher, written.id) == 1 and is_ours
        is_fixed |= written.id not in frame.f_locals and not names
    else:
        is_fixed = isinstance(written, ast.Lambda)
    if is_fixed and {*names} <= syntax.find_definitely_assigned(launcher, launch):
        with ignoring("guarding a grid function", Uneditable):
            values = {name: frame.f_locals[name] for name in names}
            for name, value in values.items():
                spell(name, value)
            return values
    return None


def _strip_contiguous(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(func=ast.Attribute(value=tensor, attr="contiguous"), args=[], keywords=[]):
            return tensor
    return node


def spell(text: str, value: object) -> str:
    """Return a literal for the value, as the guard's helper will see it."""
    if isinstance(value, torch.Tensor):
        strides = () if value.is_contiguous() else (value.stride(),)
        return _tuple([*map(str, (value.dtype, *value.shape, *strides))])
    if isinstance(value, (tl.dtype, tl.constexpr, torch.dtype)):
        return repr(str(value))
    if hasattr(value, "fn") and (code := _kernelopt_fingerprint(value)) != "unknown":
        return repr(code)
    if isinstance(value, tuple):
        items = [spell(text, item) for item in value]
        # A kernel reads a named tuple by its fields, so their names count too.
        is_named = hasattr(value, "_fields") and not any(map(_has_an_address, value))
        return repr(str(value)) if is_named else _tuple(items)
    try:
        return repr(_as_plain(value))
    except TypeError:
        kind = type(value).__name__
        raise Uneditable(f"a guard cannot compare `{text}`, which is a {kind}") from None


def find_overlap(values: Iterable[object]) -> Overlap:
    """Return how the tensors among these values share memory, in the guard's order."""
    tensors = [leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, torch.Tensor)]
    found: Overlap = _kernelopt_overlap(tensors)
    return found


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _has_an_address(value: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) or callable(leaf) for leaf in tree_leaves(value))


def _as_plain(value: object) -> object:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(_as_plain, value))
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    raise TypeError

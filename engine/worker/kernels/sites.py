"""Describes a Triton launch where it is made: what a guard must check, and what may be edited."""

import ast
import contextlib
import linecache
import math
import numbers
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
import triton.language as tl
from triton.runtime import Autotuner, Heuristics, JITFunction
from triton.runtime.interpreter import InterpretedFunction

from kernelopt.engine.kernels import syntax
from kernelopt.engine.kernels.cases import Site
from kernelopt.engine.worker.kernels import frames

JIT_TYPES = (JITFunction, InterpretedFunction)


class Uneditable(Exception):
    pass


def layers(kernel: Any) -> list[Any]:
    """From the outermost autotuner or heuristics to the jit function, if there is one."""
    found = [kernel]
    while not isinstance(found[-1], JIT_TYPES) and hasattr(found[-1], "fn"):
        found.append(found[-1].fn)
    return found


def describe(frame: FrameType, kernel: Any, grid: Any, sent: dict[str, Any]) -> Site:
    """`sent` is what the jit function got, by name, options included."""
    index, launch = _expression(frame)
    facts = tuple(dict(_facts(frame, launch, kernel, sent)).items())
    site = Site(index, facts, tuple(layers(kernel)[-1].arg_names))
    if callable(grid):
        site = replace(site, grid_reads=_reads(grid, sent))
    match layers(kernel)[:-1]:
        case []:
            return site
        case [Heuristics() as heuristics]:
            return replace(site, derived=(*heuristics.values,))
        case [Autotuner() as tuner]:
            return _tuned(site, tuner, "{0}.fn", {})
        case [Autotuner() as tuner, Heuristics() as heuristics]:
            return _tuned(site, tuner, "{0}.fn", heuristics.values)
        case [Heuristics() as heuristics, Autotuner() as tuner]:
            bare = "triton.heuristics({0}.values)({0}.fn.fn)"
            return _tuned(site, tuner, bare, heuristics.values)
    raise Uneditable("it is wrapped in more than one autotuner and one set of heuristics")


def _expression(frame: FrameType) -> tuple[int, ast.Call]:
    _, function = frames.launcher(frame.f_code) or (None, ast.Pass())
    found = [
        (index, launch)
        for index, launch in enumerate(syntax.launches(function))
        if launch.lineno <= frame.f_lineno <= (launch.end_lineno or 0)
    ]
    values = [
        node.value
        for node in ast.walk(function)
        if isinstance(node, (ast.Expr, ast.Assign, ast.Return))
        and not linecache.getline(frame.f_code.co_filename, node.lineno)[: node.col_offset].strip()
    ]
    if len(found) != 1 or found[0][1] not in values:
        raise Uneditable("write its launch as a statement of its own: kernel[grid](…)")
    return found[0]


def _tuned(site: Site, tuner: Any, without_tuner: str, derived: dict[str, Any]) -> Site:
    config = getattr(tuner, "best_config", None)
    if config is None or config.pre_hook:
        raise Uneditable("its autotuner runs code of its own before each launch")
    chosen = config.all_kwargs()
    if not all(type(value) in (int, bool, str) for value in chosen.values()):
        raise Uneditable("its autotuner's config holds more than numbers and text")
    configs = {repr(c.kwargs): dict(c.kwargs) for c in tuner.configs if not c.pre_hook}
    plain = [c for c in configs.values() if all(type(v) in (int, bool, str) for v in c.values())]
    return replace(
        site, derived=(*derived,), without_tuner=without_tuner, chosen=chosen, configs=(*plain,)
    )


def _reads(grid: Any, sent: dict[str, Any]) -> tuple[str, ...]:
    read: list[str] = []

    class Spy(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            read.append(name)
            return super().__getitem__(name)

    grid(Spy(sent))
    return tuple(dict.fromkeys(read))


def _facts(
    frame: FrameType, launch: ast.Call, kernel: Any, sent: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """All that the kernel is given. A guard that checks these lets no other launch through."""
    callee, grid = syntax.parts(launch)
    parameters = layers(kernel)[-1].fn.__annotations__
    constants = [sent.get(name) for name, kind in parameters.items() if "constexpr" in str(kind)]
    floats = [value for value in constants if isinstance(value, float)]
    scope = {**frame.f_globals, **frame.f_locals}
    for node in (*launch.args, *(keyword.value for keyword in launch.keywords), grid):
        node = _without_copy(node.value if isinstance(node, ast.Starred) else node)
        if isinstance(node, ast.Constant) or (node is grid and isinstance(node, ast.Lambda)):
            continue
        text = ast.unparse(node)
        if not syntax.is_plain(node):
            raise Uneditable(f"a guard would have to compute `{text}` again: give it a name first")
        value = eval(text, scope)
        if isinstance(value, float) and value not in floats:
            yield text, "float"
        elif not (node is grid and callable(value)):
            yield text, _literal(text, value)
    if syntax.names(callee) & {*frame.f_locals} or not syntax.is_plain(callee):
        names = [name for name, value in frame.f_globals.items() if value is kernel]
        if not names or not syntax.is_plain(callee):
            raise Uneditable(f"`{ast.unparse(callee)}` may be another kernel in another call")
        yield f"({ast.unparse(callee)}) is {names[0]}", "True"


def _without_copy(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(func=ast.Attribute(value=tensor, attr="contiguous"), args=[], keywords=[]):
            return tensor
    return node


def _literal(text: str, value: object) -> str:
    """As the guard's helper will see the value."""
    if isinstance(value, torch.Tensor):
        return f"({', '.join(map(str, (value.dtype, *value.shape)))}{'' if value.ndim else ','})"
    if isinstance(value, (tl.dtype, tl.constexpr, torch.dtype)):
        return repr(str(value))
    with contextlib.suppress(ValueError):
        return repr(_plain(value))
    raise Uneditable(f"a guard cannot compare `{text}`, which is a {type(value).__name__}")


def _plain(value: object) -> object:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    raise ValueError

"""Describes a Triton launch where it is made: which expression it is, and what may be edited."""

import ast
import linecache
import math
from dataclasses import replace
from types import FrameType
from typing import Any

from triton.runtime import Autotuner, Heuristics

from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import LaunchExpression
from kernelopt.engine.worker.handwritten import facts
from kernelopt.engine.worker.handwritten.facts import Uneditable
from kernelopt.engine.worker.system import frames, launches


def unwrap(kernel: Any) -> list[Any]:
    """Return the layers from the outermost autotuner or heuristics down to the jit function."""
    found = [kernel]
    while not isinstance(found[-1], launches.JIT_TYPES) and hasattr(found[-1], "fn"):
        found.append(found[-1].fn)
    return found


def describe(frame: FrameType, kernel: Any, grid: Any, sent: dict[str, Any]) -> LaunchExpression:
    """Describe the launch. `sent` is what the jit function got, by name, options included."""
    launcher, index, launch = _find_expression(frame)
    flags = syntax.find_guard_flags(launcher) & syntax.find_names(launch)
    if any(map(frame.f_locals.get, flags)):
        raise Uneditable("kernelopt has tuned this launch already")
    values = dict(facts.read_arguments(frame, launch, flags, kernel))
    exact = _exact_floats(kernel, sent)
    floats = {
        text: repr(value) if math.isfinite(value) else f"float('{value}')"
        for text, value in values.items()
        if type(value) is float and value not in exact
    }
    known = {t: "float" if t in floats else facts.spell(t, v) for t, v in values.items()}
    grid_reads = None
    if callable(grid):
        enclosed = facts.read_grid_variables(frame, launcher, launch, grid)
        known |= {name: facts.spell(name, value) for name, value in (enclosed or {}).items()}
        values |= enclosed or {}
        grid_reads = () if enclosed is None else _find_reads(grid, sent)
    parameters = tuple(unwrap(kernel)[-1].arg_names)
    site = LaunchExpression(index, tuple(known.items()), parameters, grid_reads, floats=floats)
    return _add_wrappers(replace(site, overlap=facts.find_overlap(values.values())), kernel)


def _add_wrappers(site: LaunchExpression, kernel: Any) -> LaunchExpression:
    match unwrap(kernel)[:-1]:
        case []:
            return site
        case [Heuristics() as heuristics]:
            return replace(site, derived=(*heuristics.values,))
        case [Autotuner() as tuner]:
            return _add_autotuner(site, tuner, "{0}.fn", {})
        case [Autotuner() as tuner, Heuristics() as heuristics]:
            return _add_autotuner(site, tuner, "{0}.fn", heuristics.values)
        case [Heuristics() as heuristics, Autotuner() as tuner]:
            bare = "triton.heuristics({0}.values)({0}.fn.fn)"
            return _add_autotuner(site, tuner, bare, heuristics.values)
    raise Uneditable("it is wrapped in more than one autotuner and one set of heuristics")


def _find_expression(frame: FrameType) -> tuple[ast.FunctionDef, int, ast.Call]:
    if named := frames.find_launcher(frame.f_code):
        _, function = named
        found = [
            (index, launch)
            for index, launch in enumerate(syntax.find_launches(function))
            if launch.lineno <= frame.f_lineno <= (launch.end_lineno or 0)
        ]
        if len(found) == 1 and found[0][1] in _whole_lines(function, frame.f_code.co_filename):
            return function, *found[0]
    raise Uneditable("write its launch as a statement of its own: kernel[grid](…)")


def _whole_lines(function: ast.FunctionDef, file: str) -> list[ast.expr | None]:
    """Return the values of statements that begin a line, so that a guard can go above them."""
    return [
        node.value
        for node in ast.walk(function)
        if isinstance(node, (ast.Expr, ast.Assign, ast.Return))
        and not linecache.getline(file, node.lineno)[: node.col_offset].strip()
    ]


def _add_autotuner(
    site: LaunchExpression, tuner: Any, without_tuner: str, derived: dict[str, Any]
) -> LaunchExpression:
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


def _find_reads(function: Any, sent: dict[str, Any]) -> tuple[str, ...]:
    """Return the arguments that a grid or a heuristic looks up."""
    read: list[str] = []

    class Spy(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            read.append(name)
            return super().__getitem__(name)

    function(Spy(sent))
    return tuple(dict.fromkeys(read))


def _exact_floats(kernel: Any, sent: dict[str, Any]) -> list[float]:
    """Return the float arguments that decide which code is compiled."""
    *wrappers, jit = unwrap(kernel)
    names = [name for name, kind in jit.fn.__annotations__.items() if "constexpr" in str(kind)]
    rules = (rule for it in wrappers if isinstance(it, Heuristics) for rule in it.values.values())
    names += [name for rule in rules for name in _find_reads(rule, sent)]
    return [sent[name] for name in names if isinstance(sent.get(name), float)]

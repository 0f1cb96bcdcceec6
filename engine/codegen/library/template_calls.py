"""Writes calls of the jit functions in `templates/`, and copies those into the plan."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.library.batch import Count, Varying
from kernelopt.engine.core import syntax
from kernelopt.engine.core.plan import Argument


@functools.cache
def _read_templates() -> dict[str, tuple[str, str]]:
    """Return each function's source and the names in its code."""
    functions = {}
    for path in sorted(Path(__file__).with_name("templates").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                text = f"@triton.jit\n{ast.get_source_segment(source, node)}\n"
                functions[node.name] = text, " ".join(sorted(syntax.find_names(node)))
    return functions


def find_called(code: str) -> Iterator[str]:
    """Yield the source of every template that the code names, each after those that it names."""
    for name in dict.fromkeys(re.findall(r"(?<![\w.])\w+", code)):
        if template := _read_templates().get(name):
            source, used = template
            yield from find_called(used)
            yield source


def write_call(template: str, arguments: list[str], constants: Mapping[str, Any]) -> str:
    """Return a call's text. A constant that is a string is written as code."""
    words = [*arguments, *(f"{name}={value}" for name, value in constants.items())]
    return f"{template}({', '.join(words)})"


def launch_template(
    builder: PlanBuilder,
    template: str,
    buffers: Mapping[str, str],
    sizes: Mapping[str, Any],
    blocks: Mapping[str, int],
    grid: Sequence[Count],
    warps: int,
    stages: int = 1,
) -> None:
    """Add a launch of the template itself, whose constants are the blocks and the fixed sizes."""
    arguments = [builder.make_argument(name, buffer) for name, buffer in buffers.items()]
    varying = {name: size for name, size in sizes.items() if isinstance(size, Varying)}
    arguments += [Argument(name, "i32", builder.write_size(size)) for name, size in varying.items()]
    builder.helpers |= dict.fromkeys(find_called(template))
    constants = {name: size for name, size in {**sizes, **blocks}.items() if name not in varying}
    builder.add_launch(template, arguments, constants, grid, warps, stages, sanitize_overflow=False)

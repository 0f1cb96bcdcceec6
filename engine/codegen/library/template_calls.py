"""Writes calls of the jit functions in `templates/`, and copies those into the plan."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelopt.engine.codegen.emit.builder import PlanBuilder


@functools.cache
def _read_templates() -> dict[str, str]:
    functions = {}
    for path in sorted(Path(__file__).with_name("templates").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = f"@triton.jit\n{ast.get_source_segment(source, node)}\n"
    return functions


def find_called(text: str) -> Iterator[str]:
    """Yield the source of every template that the text calls, each after those that it calls."""
    for name in re.findall(r"(?<!def )(?<![\w.])(\w+)\(", text):
        if name in _read_templates():
            yield from find_called(_read_templates()[name])
            yield _read_templates()[name]


def write_call(template: str, arguments: list[str], constants: Mapping[str, Any]) -> str:
    """Return a call's text, broken into lines. A constant that is a string is written as code."""
    words = [*arguments, *(f"{name}={value}" for name, value in constants.items())]
    lines = [""]
    for word in words:
        if len(lines[-1]) + len(word) > 86:
            lines.append("")
        lines[-1] += f" {word},"
    return f"{template}(" + "".join(f"\n       {line}" for line in lines) + "\n    )"


def launch_template(
    builder: PlanBuilder,
    template: str,
    buffers: Mapping[str, str],
    sizes: Mapping[str, Any],
    blocks: Mapping[str, int],
    grid: Sequence[int],
    warps: int,
) -> None:
    """Add a kernel that only calls the template. Sizes go into its text, and blocks do not."""
    body = f"    {write_call(template, [*buffers], {**sizes, **{name: name for name in blocks}})}\n"
    arguments = [builder.make_argument(name, buffer) for name, buffer in buffers.items()]
    builder.helpers |= dict.fromkeys(find_called(body))
    title = f"kernelopt_{template}"
    builder.add_kernel(title, body, arguments, blocks, grid, warps, sanitize_overflow=False)

"""Collects launches of templates and of written kernels into a plan."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelopt.engine.codegen.library.call_site import Surroundings
from kernelopt.engine.core.plan import (
    Argument,
    LaunchPlan,
    Region,
    Scheme,
    Scratch,
    Step,
    make_module,
    method_of,
)
from kernelopt.engine.gates import static


@dataclass(frozen=True)
class Offer:
    description: str
    plan: LaunchPlan
    neighbours: Callable[[], Iterable["Offer"]] = tuple  # the same kernels, launched otherwise
    moved_to: Callable[[Surroundings], "Offer"] | None = None  # another region around its call
    least_ms: float = 0.0  # for its arithmetic alone
    shared_bytes: int = 0  # an upper estimate, for GPUs other than those like the H100
    smaller: Callable[[], "Offer"] | None = None  # the nearest that takes less shared memory

    @property
    def kind(self) -> str:
        return method_of(self.description)


@functools.cache
def _templates() -> dict[str, str]:
    functions = {}
    for path in sorted(Path(__file__).with_name("templates").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = f"@triton.jit\n{ast.get_source_segment(source, node)}\n"
    return functions


def _templates_called_by(text: str) -> Iterator[str]:
    for name in re.findall(r"(?<!def )(?<![\w.])(\w+)\(", text):
        if name in _templates():
            yield from _templates_called_by(_templates()[name])
            yield _templates()[name]


class Assembly:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._scratch: list[Scratch] = []
        self._steps: list[Step] = []
        self._kernels: list[str] = []

    def scratch(self, dtype: str, numel: int) -> str:
        self._scratch.append(Scratch(f"scratch{len(self._scratch)}", dtype, str(numel)))
        return self._scratch[-1].name

    def argument(self, name: str, buffer: str) -> Argument:
        return static.pointer_argument(self._region, self._scratch, buffer, name)

    def launch(
        self,
        title: str,
        body: str,
        arguments: list[Argument],
        constants: Mapping[str, Any],
        grid: tuple[int, ...],
        *,
        warps: int,
        stages: int = 1,
    ) -> None:
        """`body` may call any template."""
        name = f"kernelopt_{title}_{len(self._steps)}"
        parameters = [*(a.name for a in arguments), *(f"{c}: tl.constexpr" for c in constants)]
        self._kernels.append(f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}")
        inherited = self._region.baseline.steps[-1].options if self._region.baseline.steps else {}
        options = {**inherited, "num_warps": warps, "num_stages": stages}
        options |= {"debug": "tl.device_assert" in body, "sanitize_overflow": False}
        x, y, z = map(str, (*grid, 1, 1)[:3])
        self._steps.append(Step(name, tuple(arguments), dict(constants), (x, y, z), options))

    def launch_template(
        self,
        template: str,
        buffers: Mapping[str, str],
        sizes: Mapping[str, Any],
        constants: Mapping[str, Any],
        grid: tuple[int, ...],
        *,
        warps: int,
    ) -> None:
        """Sizes go into the source, and constants into the launch."""
        passed = {**sizes, **{name: name for name in constants}}
        body = f"    {call(template, [*buffers], passed)}\n"
        arguments = [self.argument(name, buffer) for name, buffer in buffers.items()]
        self.launch(template, body, arguments, constants, grid, warps=warps)

    def plan(self, scheme: Scheme | None = None) -> LaunchPlan:
        helpers = dict.fromkeys(_templates_called_by("".join(self._kernels)))
        source = make_module([*helpers, *self._kernels])
        return LaunchPlan(source, tuple(self._steps), tuple(self._scratch), scheme=scheme)


def call(template: str, arguments: list[str], constants: Mapping[str, Any]) -> str:
    """A statement's text, broken into lines. A constant that is a string is written as code."""
    words = [*arguments, *(f"{name}={value}" for name, value in constants.items())]
    lines = [""]
    for word in words:
        if len(lines[-1]) + len(word) > 86:
            lines.append("")
        lines[-1] += f" {word},"
    return f"{template}(" + "".join(f"\n       {line}" for line in lines) + "\n    )"


def cdiv(numerator: int, denominator: int) -> int:
    return -(numerator // -denominator)


def block_for(size: int, least: int, most: int) -> int:
    """The power of two that covers the size, within bounds."""
    return max(least, min(most, 1 << (size - 1).bit_length()))

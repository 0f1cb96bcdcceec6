"""An edit of a Triton kernel as text: its `def`, and `configure(…)` with its launch settings."""

import ast
import math
import re

from kernelopt.engine.agents import code as python
from kernelopt.engine.agents.subject import NAME, Task
from kernelopt.engine.backends.handwritten.site import CaseSubject
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.site import TritonSite
from kernelopt.engine.core.plan import FREE_OPTIONS
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.report.text import shorten

MAX_LAUNCHER_LENGTH = 3000
FIXED_BODY = "Its body cannot be changed: a candidate is `configure(…)` alone."

_TENSOR = re.compile(r"\(torch\.[a-z]+(\d*)\w*((?:, \d+)*)")


class TritonSubject(CaseSubject):
    _site: TritonSite

    def task(self) -> Task:
        kernel = self._site.kernel
        contract = _contract(kernel, self._site.case)
        if (start := self.start).rewrite:
            contract += f"\nThe time of #0 is with a change that is not shown: {start.description}."
        shown = self._site.baseline if start.rewrite else start
        settings = _settings(kernel) | shown.settings
        words = [f"{name}={value!r}" for name, value in settings.items()]
        if kernel.site.grid_reads is None:
            words.append(f"grid={shown.grid or kernel.grid}")
        code = f"configure({', '.join(words)})"
        if body := shown.body or self._site.body:
            code = f"{body.rstrip()}\n\n{code}"
        else:  # a comment in the code would be gone from the next round's
            contract += f"\n{FIXED_BODY}"
        family, nbytes = self._site.cache_key.family, _count_bytes(kernel) or None
        return Task("triton", family, contract, code, self.start_ms, bytes_moved=nbytes)

    def build(self, code: str, description: str) -> Edit:
        kernel, code = self._site.kernel, python.normalize_newlines(code)
        body, given, grid = None, dict[str, int](), None
        for node in python.parse(code).body:
            match node:
                case ast.FunctionDef() if body is None:
                    node.decorator_list.clear()
                    body = node
                case ast.Expr(value=ast.Call(func=ast.Name(id="configure"), args=[]) as call):
                    given, grid = python.read_configuration(call)
                case _ if not python.is_usual_preamble(node):
                    why = "there may be one function and one `configure(…)`, and nothing else"
                    raise Refusal("allowlist", f"`{ast.unparse(node):.80}`: {why}")
        before = _settings(kernel)
        settings = {name: value for name, value in given.items() if before.get(name) != value}
        grid = None if grid and (*grid, 1, 1)[:3] == (*kernel.grid, 1, 1)[:3] else grid
        is_same = body and kernel.tree and _statements(body) == _statements(kernel.tree)
        if is_same and not grid and settings.keys() <= {*FREE_OPTIONS}:  # it needs no second kernel
            body = None
        source = python.extract_source(code, body) if body else None
        return Edit(NAME, description, settings, grid, body=source)


def _contract(kernel: Kernel, case: Case) -> str:
    given = ", ".join(
        f"{each.name}: {each.type if each.is_pointer else each.value or each.type}"
        for each in kernel.step.arguments
    )
    lines = [f"{kernel.name} runs in {case}, on a grid of {kernel.grid}, with {given}."]
    lines += [f"{text} is {literal}" for text, literal in kernel.site.facts]
    launcher = shorten(ast.unparse(kernel.launcher), MAX_LAUNCHER_LENGTH)
    return "\n".join([*lines, "It is launched, and timed, by:", launcher])


def _settings(kernel: Kernel) -> dict[str, python.Literal]:
    """Return the settings that may be changed."""
    options = {name: value for name, value in kernel.step.options.items() if name in FREE_OPTIONS}
    known = {**kernel.step.constants, "num_warps": kernel.warps, **options}
    return {k: v for k, v in known.items() if type(v) is int and k not in kernel.site.derived}


def _statements(function: ast.FunctionDef) -> list[str]:
    return [ast.dump(statement) for statement in function.body]


def _count_bytes(kernel: Kernel) -> int:
    """Return the size of the tensors in the launch's arguments."""
    tensors = (match for _, literal in kernel.site.facts for match in _TENSOR.findall(literal))
    sizes = ((int(bits or 8), map(int, re.findall(r"\d+", shape))) for bits, shape in tensors)
    return sum(bits // 8 * math.prod(shape) for bits, shape in sizes)

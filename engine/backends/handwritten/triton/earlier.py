"""Proposes again the edits that this run took out as stale. They meet every gate anew."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from kernelopt.engine.backends.handwritten.edits.domains import evaluate
from kernelopt.engine.backends.handwritten.edits.guards import Guard, read_literal
from kernelopt.engine.backends.handwritten.edits.splices import File
from kernelopt.engine.backends.handwritten.edits.staleness import Finding
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.backends.handwritten.triton.site import TritonSite, TritonTuner
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit


def propose(tuner: TritonTuner) -> Iterator[Sequence[Edit]]:
    found = (each for each in tuner.site.retired if each.guard.is_for(tuner.site.case))
    yield [edit for each in found if (edit := _restore_edit(tuner.site, each))]


def _restore_edit(site: TritonSite, finding: Finding) -> Edit | None:
    guard, kernel = finding.guard, site.kernel
    before = kernel.step.constants | kernel.step.options
    # A sibling restates the kernel as it was, and no gate is sure to notice a small change.
    if guard.launch is None or (guard.sibling and not finding.has_same_text):
        return None
    given = _read_settings(guard, guard.launch, kernel.site.parameters)
    settings = {name: value for name, value in given.items() if before.get(name) != value}
    written = guard.chosen(syntax.split_launch(guard.launch)[1])
    rows, variable = guard.find_rows(site.case) or 0, guard.domain.variable
    grid = tuple(evaluate(ast.unparse(written), rows, variable)) if written else None
    if grid is not None and {*map(type, grid)} != {int}:
        return None
    switches = {it.switch.name: name for name, it in REWRITES.items()}
    rewrite = next((switches[n] for n in settings if n in switches and n not in before), None)
    words = [f"{name} {value}" for name, value in sorted(settings.items())]
    body = _read_body(guard)
    what = ", ".join([*["a new body"] * bool(body), *words])
    return Edit("earlier", f"{what}, as before", settings, grid, rewrite, body) if what else None


def _read_settings(guard: Guard, launch: ast.Call, parameters: Sequence[str]) -> dict[str, Any]:
    named = [*zip(parameters, launch.args, strict=False)]
    named += [(keyword.arg or "", keyword.value) for keyword in launch.keywords]
    settings: dict[str, Any] = {}
    for name, node in ((name, guard.chosen(node)) for name, node in named):
        if isinstance(node, ast.Dict):
            items = zip(node.keys, node.values, strict=True)
            settings |= {str(read_literal(key)): read_literal(value) for key, value in items if key}
        elif name and node:
            settings[name] = read_literal(node)
    return settings


def _read_body(guard: Guard) -> str | None:
    file, name = File(guard.source), guard.sibling or ""
    sibling = syntax.find_function(file.tree, name)
    return file.read(sibling).replace(name, guard.kernel, 1) if sibling else None

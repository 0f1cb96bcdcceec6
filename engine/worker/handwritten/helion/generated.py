"""Reads and widens the Triton code that Helion makes of a kernel and a config."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import helion
from helion.runtime import default_launcher

from kernelopt.engine.core import float64, syntax
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.measure import watch
from kernelopt.engine.worker.system.sources import write_kernel_file
from kernelopt.runtime.plans import import_kernels


def list_jobs(
    host: Callable[..., Any], source: str, args: Sequence[object]
) -> tuple[KernelJob, ...]:
    """Run the host code, and return its launches as compile jobs without making them."""
    found = []

    def note(kernel: Any, grid: Any, *values: Any, **options: Any) -> None:
        found.append(watch.describe_launch(kernel.fn, values, {**options, "grid": grid}).job)

    host(*args, _launcher=note)
    code = _device_code(source)
    return tuple(replace(job, source=code, path=None, as_launched=True) for job in found)


def _device_code(source: str) -> str:
    """Blank the host code, to spare compiles Helion's import. Triton's cache counts lines."""
    body = ast.parse(source).body
    kept = [node for node in body if isinstance(node, ast.Assign) or _is_jit(node)]
    used = {"annotations"}.union(*map(syntax.find_names, kept))
    for node in body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            bound = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
            kept += [node] if bound & used else []
    numbers = {n for node in kept for n in range(syntax.first_line(node), node.end_lineno or 0)}
    numbers |= {node.end_lineno or 0 for node in kept}
    lines = enumerate(source.split("\n"), 1)
    return "\n".join(line if number in numbers else "" for number, line in lines)


def _is_jit(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef) and bool(node.decorator_list)


@functools.lru_cache(maxsize=1)
def build_float64(bound: Any, folder: Path) -> Callable[..., Any]:
    """Widen the kernel at the same block sizes, since its meaning may depend on them."""
    plain = {key: value for key, value in bound._config.items() if not key.startswith("range_")}
    plain |= {"indexing": "pointer", "num_stages": 1, "maxnreg": None}
    with compat.disable_torch_function():
        source = bound.to_triton_code(helion.Config(**plain))
    if any(construct in source for construct in float64.NO_FLOAT64_CONSTRUCTS):
        raise TypeError(f"{bound.kernel.name} has no float64 form")
    tree = ast.parse(source)
    for node in filter(_is_jit, tree.body):
        float64.widen_function(node)
    module = import_kernels(write_kernel_file(folder, ast.unparse(tree)))

    def launch(*args: Any, **kwargs: Any) -> Any:
        with compat.disable_torch_function():  # Triton has to see the tensors' true types
            return default_launcher(*args, **kwargs)

    return functools.partial(getattr(module, bound.kernel.name), _launcher=launch)

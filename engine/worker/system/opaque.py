"""Lets Inductor's Triton backend for the CPU compile around the kernels that it cannot trace.

On a GPU, none of these kernels is part of a region either, so the same regions are searched.
"""

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.interpreter import GridExecutor

from kernelopt.engine.worker import compat


def install() -> None:
    # Dynamo would trace the interpreter itself.
    GridExecutor.__call__ = torch.compiler.disable(GridExecutor.__call__)
    _keep_triton_ops_whole()
    _send_templates_to_cpp()


class _SkippedWhileTracing:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: object) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            if not any(
                isinstance(leaf, compat.FakeTensor) for leaf in compat.tree_leaves((args, kwargs))
            ):
                self._kernel[grid](*args, **kwargs)

        return launch


def _keep_triton_ops_whole() -> None:
    """Turn each `triton_op` into a `custom_op`, since torch cannot trace an interpreted kernel."""

    def triton_op(name: str, function: Any = None, /, **options: Any) -> Any:
        def define(function: Callable[..., Any]) -> Any:
            operation = torch.library.custom_op(name, function, **options)
            operation.register_fake(function)
            return operation

        return define(function) if function else define

    library: Any = torch.library
    library.triton_op, library.wrap_triton = triton_op, _SkippedWhileTracing


def _send_templates_to_cpp() -> None:
    """Hand templates to the C++ backend, since on a CPU only that can write FlexAttention."""
    scheduling = compat.get_triton_scheduling()
    can_fuse = scheduling.can_fuse

    def codegen_template(self: Any, template: Any, *fused: Any) -> Any:
        cpp = compat.make_cpp_scheduling(self.scheduler)
        template.group = template.group[0], cpp.group_fn(template.get_ranges())
        return cpp.codegen_template(template, *fused)

    def can_fuse_without_templates(self: Any, first: Any, second: Any) -> bool:
        return not (first.is_template() or second.is_template()) and can_fuse(self, first, second)

    scheduling.codegen_template = codegen_template
    scheduling.can_fuse_vertical = scheduling.can_fuse_horizontal = can_fuse_without_templates

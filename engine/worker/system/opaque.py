"""Lets Inductor's Triton backend for the CPU compile around the kernels that it cannot trace.

On a GPU, none of these kernels is part of a region either, so the same regions are searched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor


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
            if not any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs))):
                self._kernel[grid](*args, **kwargs)

        return launch


def _keep_triton_ops_whole() -> None:
    """Torch cannot trace an interpreted kernel, so a `triton_op` becomes a `custom_op`."""

    def triton_op(name: str, function: Any = None, /, **options: Any) -> Any:
        def define(function: Callable[..., Any]) -> Any:
            operation = torch.library.custom_op(name, function, **options)
            operation.register_fake(function)
            return operation

        return define(function) if function else define

    library: Any = torch.library
    library.triton_op, library.wrap_triton = triton_op, _SkippedWhileTracing


def _send_templates_to_cpp() -> None:
    """On a CPU, FlexAttention is a C++ template, which only the C++ backend can write out."""
    from torch._inductor.codegen.triton import TritonScheduling

    scheduling: Any = TritonScheduling
    can_fuse = scheduling.can_fuse

    def codegen_template(self: Any, template: Any, *fused: Any) -> Any:
        from torch._inductor.codegen.cpp import CppScheduling

        cpp = CppScheduling(self.scheduler)
        template.group = template.group[0], cpp.group_fn(template.get_ranges())
        return cpp.codegen_template(template, *fused)

    def can_fuse_without_templates(self: Any, first: Any, second: Any) -> bool:
        return not (first.is_template() or second.is_template()) and can_fuse(self, first, second)

    scheduling.codegen_template = codegen_template
    scheduling.can_fuse_vertical = scheduling.can_fuse_horizontal = can_fuse_without_templates

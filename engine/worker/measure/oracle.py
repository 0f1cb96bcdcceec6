"""Builds the float64 reference, from a region's own kernels or from a whole model."""

import ast
import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from kernelopt.engine.core.plan import Argument, LaunchPlan
from kernelopt.engine.worker.compat import tree_map_only

FLOAT_POINTERS = ("*fp16", "*bf16", "*fp32", "*fp64")
NARROW_TYPES = (torch.float32, torch.float16, torch.bfloat16)
NO_FLOAT64_CONSTRUCTS = ("bitcast=True", "inline_asm", "float8")


def widen_plan(plan: LaunchPlan, written: Collection[str]) -> LaunchPlan | None:
    """Return the same kernels computing and storing in float64. Inputs keep their types."""
    if any(construct in plan.source for construct in NO_FLOAT64_CONSTRUCTS):
        return None
    tree = ast.parse(plan.source)
    floats = {
        step.kernel: {a.name for a in step.arguments if a.type in FLOAT_POINTERS}
        for step in plan.steps
    }
    for function in tree.body:
        if isinstance(function, ast.FunctionDef):
            _Widen(floats.get(function.name, set())).visit(function)

    def widen(a: Argument) -> Argument:
        return replace(a, type="*fp64") if a.type in FLOAT_POINTERS and a.value in written else a

    steps = (replace(step, arguments=tuple(map(widen, step.arguments))) for step in plan.steps)
    return LaunchPlan(ast.unparse(tree), tuple(steps))


def widen_function(function: ast.FunctionDef) -> None:
    """Rewrite a jit function, which will be given float64 tensors, to compute in float64."""
    _Widen(set()).visit(function)


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Widen(ast.NodeTransformer):
    def __init__(self, float_pointers: set[str]) -> None:
        self._float_pointers = float_pointers

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in ("float32", "float16", "bfloat16"):
            return _parse("tl.float64")
        if node.attr == "sqrt_rn":  # this and div_rn take fp32 only
            return _parse("tl.sqrt")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = ast.unparse(node.func)
        if callee.endswith(".div_rn"):
            return ast.BinOp(node.args[0], ast.Div(), node.args[1])
        if callee == "tl.load" and any(
            isinstance(name, ast.Name) and name.id in self._float_pointers
            for name in ast.walk(node.args[0])
        ):
            return _parse(f"{ast.unparse(node)}.to(tl.float64)")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        value = node.value.operand if isinstance(node.value, ast.UnaryOp) else node.value
        is_literal = isinstance(value, ast.Constant) and isinstance(value.value, float)
        if is_literal or ast.unparse(value).startswith("float("):  # it would become fp32
            node.value = _parse(f"tl.full([], {ast.unparse(node.value)}, tl.float64)")
        return node


class _Float64Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def _wide_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Widen on use, since a model may hold a tensor in an attribute, closure or global."""
        if (dtype := wide_type(tensor.dtype)) == tensor.dtype:
            return tensor
        if tensor not in self._copies:  # one copy, so that an update in place lasts
            self._copies[tensor] = tensor.to(dtype)
        return self._copies[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            # A checkpointed block runs again in there. Given edges, it does not come back here.
            with self:
                outputs, inputs = (tuple(map(get_gradient_edge, tensors)) for tensors in args)
                return func(outputs, inputs, **(kwargs or {}))
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        if getattr(func, "__name__", "") in ("_grouped_mm", "grouped_mm"):
            func = _multiply_groups
        if func is not torch.Tensor.view:  # there a dtype names the bits, not a precision
            args, kwargs = tree_map_only(torch.dtype, wide_type, (args, kwargs))
        is_bit_cast = func is torch.Tensor.view and any(isinstance(a, torch.dtype) for a in args)
        if not is_bit_cast:
            args, kwargs = tree_map_only(torch.Tensor, self._wide_copy, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _multiply_groups(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Compute torch's grouped matmul, which has no float64 kernel, one group at a time."""
    if bias is not None:
        raise TypeError("a grouped matmul with a bias has no float64 form")
    if offs is None:
        return left @ right
    spans = [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, span] @ right[span] for span in spans])
    if left.ndim == 2:  # what lies past the last group is unspecified
        rows = torch.cat([left[span] @ each for span, each in zip(spans, right, strict=True)])
        return torch.nn.functional.pad(rows, (0, 0, 0, len(left) - len(rows)))
    columns = torch.cat([each @ right[:, span] for each, span in zip(left, spans, strict=True)], 1)
    return torch.nn.functional.pad(columns, (0, right.shape[1] - columns.shape[1]))


def wide_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype in NARROW_TYPES else dtype


@contextlib.contextmanager
def use_float64() -> Iterator[None]:
    """Make a model's own casts, new tensors and held tensors float64 too."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64Mode():
            yield
    finally:
        torch.set_default_dtype(default)

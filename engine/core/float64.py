"""Rewrites Triton kernels to compute in float64, which gives gate 2 its reference."""

import ast
from collections.abc import Collection
from dataclasses import replace

from kernelopt.engine.core.plan import Argument, LaunchPlan, Region

FLOAT_POINTERS = ("*fp16", "*bf16", "*fp32", "*fp64")
NO_FLOAT64_CONSTRUCTS = ("bitcast=True", "inline_asm", "float8")


def widen_region(region: Region, *, inputs_too: bool = False) -> LaunchPlan | None:
    """Return the region's own kernels in float64, or None if they have no such form."""
    widened = {
        f"p{index}"
        for index, pointer in enumerate(region.pointers)
        if inputs_too or region.buffers[pointer.buffer].is_written
    }
    return widen_plan(region.baseline, widened)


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

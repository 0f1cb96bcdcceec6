"""Lifts a kernel's sizes and strides into constexpr parameters, so that one text serves all sizes.

Triton makes no difference between a literal and a constexpr. A size is named by its place in the
code, and never by its value alone, so that kernels get the same names whatever their sizes.
"""

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kernelopt.engine.codegen.tidy import variables
from kernelopt.engine.codegen.tidy.variables import get_target
from kernelopt.engine.core.plan import Constant

_LANES = re.compile(r"tl\.arange\(0, (\w+BLOCK)\b")
_DATA = re.compile(r"(v|tmp|acc|carry)\d*")  # computed values, as opposed to indices


def lift_sizes(
    function: ast.FunctionDef, helpers: Mapping[str, Sequence[str]]
) -> dict[str, Constant]:
    """Give the function a parameter for each size, and return their values.

    `helpers` has the parameters of each function that it may call.
    """
    sizes = _Sizes(function)
    _LiftExtents(sizes).visit(function)
    _LiftStrides(sizes, helpers).visit(function)
    for name in sizes.values:
        function.args.args.append(ast.arg(name, ast.parse("tl.constexpr", mode="eval").body))
    return sizes.values


class _Sizes:
    """This holds the sizes that were lifted, and which index runs up to which."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._taken = set(variables.count_writes(function))
        self.values: dict[str, Constant] = {}
        self.extents: dict[str, str] = {}  # by index variable
        self.moduli: list[tuple[str, str]] = []  # what is divided, and the size that divides it

    def claim(self, name: str, value: Constant) -> ast.Name:
        """Return a parameter with that value. It gets a number if the name has another value."""
        options = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        free = (each for each in options if each not in self._taken)
        name = next(each for each in free if repr(self.values.get(each, value)) == repr(value))
        self.values[name] = value
        return ast.Name(name, ast.Load())

    def lift(self, name: str, node: ast.expr) -> ast.expr:
        """Lift an integer, or the integer that a batch or a block size is combined with."""
        match node:
            case ast.Constant(value=int(number)):
                return self.claim(name, number)
            case ast.BinOp(ast.Name("samples"), ast.Mult(), factor):
                node.right = self.lift(f"{name}_PER_SAMPLE", factor)
            case ast.BinOp(left, ast.Mult() | ast.FloorDiv(), ast.Name()):
                node.left = self.lift(name, left)
        return node


def _name_extent(block: str) -> str:
    """Return X_SIZE for XBLOCK, and ROWS for ROW_BLOCK."""
    stem = block.removesuffix("BLOCK").rstrip("_")
    return f"{stem}S" if len(stem) > 2 else f"{stem}_SIZE"


class _Pass(ast.NodeTransformer):
    def __init__(self, sizes: _Sizes) -> None:
        self._sizes, self._target = sizes, ""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            self._target = get_target(node)
        return super().visit(node)


class _LiftExtents(_Pass):
    """This pass lifts the numbers at which indices end."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        for each in ast.walk(node):
            if (name := get_target(each)) and (lanes := _LANES.search(ast.unparse(each))):
                self._sizes.extents[name] = _name_extent(lanes[1])
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        match node:
            case ast.AnnAssign(ast.Name(name), value=ast.Constant(value=int(block))):
                if name.endswith("BLOCK") and name not in self._sizes.values:
                    self._sizes.values[name] = block
                    return None
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if self._target.endswith("numel"):
            node.value = self._sizes.lift(_name_extent(self._target[:-5].upper()), node.value)
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        match node:
            case ast.For(ast.Name(index), ast.Call(args=[_, _, ast.Name(block)] as bounds)):
                for at in (at for at in (0, 1) if ast.unparse(bounds[at]) != "0"):
                    bounds[at] = self._sizes.lift(_name_extent(block), bounds[at])
            case ast.For(ast.Name(index), ast.Call(args=[count] as bounds)):
                self._sizes.extents[index] = f"{index.upper()}_SIZE"
                bounds[0] = self._sizes.lift(self._sizes.extents[index], count)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Attribute(attr="cdiv"), [count, ast.Name(block)]):
                node.args[0] = self._sizes.lift(_name_extent(block), count)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ast.Name(index), [ast.Lt()], [end]) if index in self._sizes.extents:
                if self._target.endswith("_ok") or self._target.startswith("has_"):
                    node.comparators = [self._sizes.lift(self._sizes.extents[index], end)]
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(left, ast.Mod(), ast.Constant(value=int(modulus))):
                if self._target and not _DATA.fullmatch(self._target):
                    node.right = name = self._sizes.claim(f"{self._target.upper()}_SIZE", modulus)
                    self._sizes.extents.setdefault(self._target, name.id)
                    self._sizes.moduli.append((ast.unparse(left), name.id))
        return node


class _LiftStrides(_Pass):
    """This pass lifts the factors and divisors of indices, and the constants of templates."""

    def __init__(self, sizes: _Sizes, helpers: Mapping[str, Sequence[str]]) -> None:
        super().__init__(sizes)
        self._helpers = helpers

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if node.keywords and (parameters := self._helpers.get(ast.unparse(node.func))):
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            for name in parameters[len(node.args) :]:
                is_code = bool(variables.find_names(value := given[name]))
                node.args += [
                    value if is_code else self._sizes.claim(name, ast.literal_eval(value))
                ]
            node.keywords = []
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if isinstance(node.op, ast.FloorDiv):
            node.value = self._lift_divisor(node.target, node.value)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        match node:
            case ast.BinOp(left, ast.FloorDiv(), divisor) if self._target:
                node.right = self._lift_divisor(left, divisor)
            case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant(value=int(offset))):
                # A window's many offsets stay, but not the one where a named pointer starts.
                if self._target == "windows":
                    node.right = self._sizes.claim("WINDOWS_OFFSET", offset)
            case ast.BinOp(left, ast.Add(), ast.BinOp(op=ast.Mult()) as term):
                self._lift_stride(term, before=left)
            case ast.BinOp(op=ast.Mult()):
                self._lift_stride(node)
        return self.generic_visit(node)

    def _lift_divisor(self, dividend: ast.expr, node: ast.expr) -> ast.expr:
        """Name a divisor after the digit below it, if that has its size."""
        if not isinstance(node, ast.Constant) or _DATA.fullmatch(self._target):
            return node
        text, values = ast.unparse(dividend), self._sizes.values
        below = (n for base, n in self._sizes.moduli if base == text and values[n] == node.value)
        return self._sizes.lift(next(below, f"{(self._target or text).upper()}_STEP"), node)

    def _lift_stride(self, term: ast.BinOp, before: ast.expr | None = None) -> None:
        """Name a stride after its index, or after the size of a faster index that it follows."""
        side = "left" if isinstance(term.left, ast.Constant) else "right"
        factor, indexed = getattr(term, side), term.right if side == "left" else term.left
        names = [name.id for name in variables.find_names(indexed) if name.id != "tl"]
        if not isinstance(factor, ast.Constant) or type(factor.value) is not int or len(names) != 1:
            return
        if factor.value and not _DATA.fullmatch(names[0]):
            dense = self._sizes.extents.get(getattr(before, "id", ""), "")
            is_dense = self._sizes.values.get(dense) == factor.value
            name = dense if is_dense else f"{names[0].upper()}_STRIDE"
            setattr(term, side, self._sizes.claim(name, factor.value))

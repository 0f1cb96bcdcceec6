"""Makes a region with dynamic sizes readable, by fixing them at the values that were seen.

If only the batch differs between its cases, its kernels are laid out for the largest and then
launched over fewer samples. The batch has no name there: it is the slowest part of one axis.
"""

import ast
import math
import re
from dataclasses import dataclass, fields, replace
from typing import Any

from kernelopt.engine.loops.tiling import Tiling
from kernelopt.engine.loops.values import Stage, Unsupported
from kernelopt.engine.plan import Argument, LaunchPlan, Region, Step, evaluate

FLOORED = {
    "triton_helpers.div_floor_integer": ast.FloorDiv,
    "triton_helpers.remainder_integer": ast.Mod,
}
# The signs of a difference for which each comparison holds.
HOLDS_FOR = {ast.Gt: (1,), ast.GtE: (0, 1), ast.Lt: (-1,), ast.LtE: (-1, 0)}


@dataclass(frozen=True)
class Batch:
    axis: str  # its name in the last launch's stage, before any cut
    size: str  # the region's name for that axis's length
    unit: int  # which divides every length that it has
    most: int  # units

    @property
    def argument(self) -> Argument:
        return Argument("samples", "i32", f"{self.size} // {self.unit}".removesuffix(" // 1"))

    def bound(self, stage: Stage, tiling: Tiling) -> Tiling:
        """With the batch as the grid's slowest part, and the grid's end left to the launch."""
        slowest = [a for a in stage.axes if re.fullmatch(f"{self.axis}1*", a.name)]
        touched = [load.pointer for load in stage.loads] + [store.pointer for store in stage.stores]
        if not slowest and all(pointer.startswith("scratch") for pointer in touched):
            return tiling
        dim = next((d for d in tiling.grid if [*d.axes[-1:]] == slowest), None)
        if not dim or not slowest or slowest[0].extent % self.most or dim.step > 1:
            raise Unsupported("the batch is not the slowest part of an axis of the grid")
        grid = (*(other for other in tiling.grid if other is not dim), dim)
        return replace(tiling, grid=grid, per_sample=dim.extent // self.most)


@dataclass(frozen=True)
class Pinned(Region):
    batch: Batch | None = None

    __hash__ = Region.__hash__


def pinned(region: Region) -> Region:
    """Raises `Unsupported` if anything but the batch differs between its cases."""
    if not region.sizes:
        return region
    tree = ast.parse(region.baseline.source)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    steps = []
    for step in region.baseline.steps:
        given = [a for a in step.arguments if not a.is_pointer]
        known = {a.name: evaluate(a.value, region.size_names) for a in given}
        symbols = {name: size for name, size in known.items() if not name.endswith("numel")}
        _Fix(symbols).visit(functions[step.kernel])
        arguments = (replace(a, value=str(known.get(a.name, a.value))) for a in step.arguments)
        steps.append(replace(step, arguments=tuple(a for a in arguments if a.name not in symbols)))
    own = {field.name: getattr(region, field.name) for field in fields(Region)}
    own["baseline"] = LaunchPlan(ast.unparse(tree), tuple(steps))
    return Pinned(**own, batch=_batch(region) if region.smaller else None)


def _batch(region: Region) -> Batch:
    every = [each.size_names for each in (region, *region.smaller)]

    def varying(step: Step) -> Argument:
        sizes = (a for a in step.arguments if not a.is_pointer)
        match [a for a in sizes if len({evaluate(a.value, names) for names in every}) > 1]:
            case [Argument(name="xnumel" | "ynumel") as only]:
                return only
        raise Unsupported("more than its batch varies")

    *_, last = map(varying, region.baseline.steps)
    unit, most = math.gcd(*(names[last.value] for names in every)), region.size_names[last.value]
    if most >= 2**30:
        raise Unsupported("its samples need 64-bit offsets")
    return Batch(f"s{len(region.baseline.steps) - 1}{last.name[0]}", last.value, unit, most // unit)


class _Fix(ast.NodeTransformer):
    """Puts numbers in the place of names, and works out the integer arithmetic on them."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(self._sizes[node.id]) if node.id in self._sizes else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if operator := FLOORED.get(ast.unparse(node.func)):
            return _folded(ast.BinOp(node.args[0], operator(), node.args[1])) or node
        match node.func:
            case ast.Attribute(value=ast.Constant() as size, attr="to"):
                text = f"tl.full([], {ast.unparse(size)}, {ast.unparse(node.args[0])})"
                return ast.parse(text, mode="eval").body
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node.left, node.op, node.right:
            # Inductor writes max(a, b) as a * (a >= b) + b * (b > a).
            case _, ast.Mult(), ast.Compare(left=left, ops=[order], comparators=[right]):
                difference: Any = _folded(ast.BinOp(left, ast.Sub(), right))
                if difference and type(order) in HOLDS_FOR:
                    sign = (difference.value > 0) - (difference.value < 0)
                    node.right = ast.Constant(int(sign in HOLDS_FOR[type(order)]))
        is_rounded = isinstance(node.op, (ast.FloorDiv, ast.Mod))
        # Triton rounds a negative quotient towards zero.
        return node if is_rounded and "-" in ast.unparse(node) else _folded(node) or node


def _folded(node: ast.expr) -> ast.Constant | None:
    try:
        return ast.Constant(evaluate(ast.unparse(node), {}))
    except ValueError:
        return None

"""Makes a region with dynamic sizes readable, by fixing them at the values that were seen.

If only the batch differs between its cases, its kernels are laid out for the largest and then
launched over fewer samples. The batch has no name there: it is the slowest part of one axis.
Around a library call, it is the first dimension of the call's result.
"""

import ast
import math
import re
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from operator import ge, gt, le, lt
from typing import Any

from kernelopt.engine.codegen.ir import Stage, Tiling, Unsupported, require
from kernelopt.engine.core.plan import Argument, LaunchPlan, Region, Step, evaluate

FLOORED = {
    "triton_helpers.div_floor_integer": ast.FloorDiv,
    "triton_helpers.remainder_integer": ast.Mod,
}
ORDERS: dict[type, Any] = {ast.Gt: gt, ast.GtE: ge, ast.Lt: lt, ast.LtE: le}
SAMPLES = "samples"  # the kernels' parameter for the batch
BATCH_AXIS = "batch"  # the first axis of a library call's result, where that varies


@dataclass(frozen=True)
class Batch:
    """The batch is the one size that a plan takes at launch, as a number of samples."""

    axis: str  # its name in the last launch's stage, before any cut
    size: str  # the region's name for that axis's length
    unit: int  # which divides every length that it has
    max_units: int

    @property
    def argument(self) -> Argument:
        units = self.size if self.unit == 1 else f"{self.size} // {self.unit}"
        return Argument(SAMPLES, "i32", units)

    def write_size(self, code: str) -> str:
        """Return a count in a kernel's terms as a size expression of the plan."""
        units = self.size if self.unit == 1 else f"({self.argument.value})"
        return code.replace("tl.cdiv", "cdiv").replace(SAMPLES, units)

    def bind(self, stage: Stage, tiling: Tiling) -> Tiling:
        """Make the batch the grid's slowest part, and leave the grid's end to the launch."""
        # Cutting an axis in two appends 1 to the name of its slower part.
        slowest = [axis for axis in stage.axes if re.fullmatch(f"{self.axis}1*", axis.name)]
        touched = [load.pointer for load in stage.loads] + [store.pointer for store in stage.stores]
        if not slowest and all(pointer.startswith("scratch") for pointer in touched):
            return tiling
        dim = next((dim for dim in tiling.grid if list(dim.axes[-1:]) == slowest), None)
        if not dim or not slowest or slowest[0].extent % self.max_units or dim.step > 1:
            raise Unsupported("the batch is not the slowest part of an axis of the grid")
        grid = (*(other for other in tiling.grid if other is not dim), dim)
        return replace(tiling, grid=grid, per_sample=dim.extent // self.max_units)


@dataclass(frozen=True)
class Pinned(Region):
    """A pinned region has numbers for sizes. With no batch, it holds for those sizes alone."""

    batch: Batch | None = None

    __hash__ = Region.__hash__


def pin_sizes(region: Region) -> Region:
    """Return the region with numbers for sizes. Only the batch may differ between its cases."""
    if not region.sizes:
        return region
    tree = ast.parse(region.baseline.source)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    steps = [_pin(step, functions[step.kernel], region) for step in region.baseline.steps]
    own = {field.name: getattr(region, field.name) for field in fields(Region)}
    own["baseline"] = LaunchPlan(ast.unparse(tree), tuple(steps))
    return Pinned(**own, batch=_find_kernels_batch(region) if region.smaller else None)


def _find_call_batch(region: Region) -> Batch:
    """Return the batch of a library call that has smaller cases. It is the region's last size."""
    size, cases = f"n{len(region.sizes) - 1}", [it.size_names for it in (region, *region.smaller)]
    for argument in (a for step in region.baseline.steps for a in _list_size_arguments(step)):
        lengths = [evaluate(argument.value, names) for names in cases]
        per_sample = {Fraction(n, names[size]) for n, names in zip(lengths, cases, strict=True)}
        follows_batch = argument.name in ("xnumel", "ynumel") and len(per_sample) == 1
        require(len(set(lengths)) == 1 or follows_batch, "more than its batch varies")
    require(region.sizes[-1] < 2**30, "its samples need 64-bit offsets")
    return Batch(BATCH_AXIS, size, 1, region.sizes[-1])


def find_batch(region: Region) -> Batch | None:
    """Return the size that the region's plans take at launch, if there is one."""
    if isinstance(region, Pinned):
        return region.batch
    return _find_call_batch(region) if region.library and region.smaller else None


def _pin(step: Step, function: ast.FunctionDef, region: Region) -> Step:
    """Write symbols such as `ks0` into the function's text. Element counts stay arguments."""
    sizes = {a.name: evaluate(a.value, region.size_names) for a in _list_size_arguments(step)}
    symbols = {name: size for name, size in sizes.items() if not name.endswith("numel")}
    _FoldSizes(symbols).visit(function)
    arguments = (
        replace(argument, value=str(sizes.get(argument.name, argument.value)))
        for argument in step.arguments
        if argument.name not in symbols
    )
    return replace(step, arguments=tuple(arguments))


def _list_size_arguments(step: Step) -> list[Argument]:
    return [argument for argument in step.arguments if not argument.is_pointer]


def _find_kernels_batch(region: Region) -> Batch:
    cases = [each.size_names for each in (region, *region.smaller)]

    def find_lengths(argument: Argument) -> set[int]:
        return {evaluate(argument.value, names) for names in cases}

    def find_varying(step: Step) -> Argument:
        match [each for each in _list_size_arguments(step) if len(find_lengths(each)) > 1]:
            case [Argument(name="xnumel" | "ynumel") as only]:
                return only
        raise Unsupported("more than its batch varies")

    *earlier, last = map(find_varying, region.baseline.steps)
    unit, max_length = math.gcd(*find_lengths(last)), region.size_names[last.value]
    require(max_length < 2**30, "its samples need 64-bit offsets")
    axis = f"s{len(earlier)}{last.name.removesuffix('numel')}"  # as `fuse` names it
    return Batch(axis, last.value, unit, max_length // unit)


class _FoldSizes(ast.NodeTransformer):
    """This pass puts numbers in the place of names, and folds the arithmetic on them."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(self._sizes[node.id]) if node.id in self._sizes else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if floored := FLOORED.get(ast.unparse(node.func)):
            return _fold(ast.BinOp(node.args[0], floored(), node.args[1])) or node
        match node.func:
            case ast.Attribute(value=ast.Constant() as size, attr="to"):  # a number has no `to`
                text = f"tl.full([], {ast.unparse(size)}, {ast.unparse(node.args[0])})"
                return ast.parse(text, mode="eval").body
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult):  # Inductor writes max(a, b) as a * (a >= b) + b * (b > a)
            node.right = _fold_comparison(node.right) or node.right
        if isinstance(node.op, (ast.FloorDiv, ast.Mod)) and "-" in ast.unparse(node):
            return node  # Triton rounds a negative quotient towards zero, and Python does not
        return _fold(node) or node


def _fold(node: ast.expr) -> ast.Constant | None:
    try:
        return ast.Constant(evaluate(ast.unparse(node), {}))
    except ValueError:  # it is no constant
        return None


def _fold_comparison(node: ast.expr) -> ast.Constant | None:
    """Return a comparison of two numbers as 0 or 1."""
    match node:
        case ast.Compare(left=left, ops=[order], comparators=[right]) if type(order) in ORDERS:
            if (first := _fold(left)) and (second := _fold(right)):
                return ast.Constant(int(ORDERS[type(order)](first.value, second.value)))
    return None

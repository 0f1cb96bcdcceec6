"""Works out what a draft's `launch` reads from its pointers, such as `p0.shape[1]`."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Mapping

from kernelopt.engine.core.plan import Pointer

FUNCTIONS: dict[str, Callable[[list[int]], int]] = {
    "min": min,
    "max": max,
    "next_power_of_2": lambda sizes: 1 << (max(sizes) - 1).bit_length(),
}


def occur_in(code: str) -> bool:
    return bool(re.search(r"\.(shape|stride|numel)\b", code.rpartition("def launch")[2]))


class ShapeReads(ast.NodeTransformer):
    """This puts numbers in their place, and in that of `FUNCTIONS`. It may raise ValueError."""

    def __init__(self, pointers: Mapping[str, Pointer], number: Callable[[ast.expr], int]) -> None:
        self._pointers, self._number = pointers, number

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr="shape") if name in self._pointers:
                return _make_tuple(self._pointers[name].shape)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.value, ast.Tuple):
            return self._pick(node.value, node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        owner, _, name = ast.unparse(node.func).rpartition(".")
        if owner in ("", "triton") and name in FUNCTIONS:
            return ast.Constant(FUNCTIONS[name]([*map(self._number, node.args)]))
        match self._pointers.get(owner), name, node.args:
            case Pointer(shape=shape), "numel", []:
                return ast.Constant(math.prod(shape))
            case Pointer(stride=stride), "stride", []:
                return _make_tuple(stride)
            case Pointer(stride=stride), "stride", [axis]:
                return self._pick(_make_tuple(stride), axis)
        return node

    def _pick(self, sizes: ast.Tuple, index: ast.expr) -> ast.expr:
        if not -len(sizes.elts) <= (axis := self._number(index)) < len(sizes.elts):
            raise ValueError(f"{ast.unparse(sizes)} has no axis {axis}")
        return sizes.elts[axis]


def _make_tuple(numbers: Iterable[int]) -> ast.Tuple:
    return ast.Tuple([*map(ast.Constant, numbers)], ast.Load())

"""Works out what a draft's `launch` reads from its pointers, such as `p0.shape[1]`."""

import ast
import math
from collections.abc import Callable, Iterable

from kernelopt.engine.core.plan import Pointer

FUNCTIONS: dict[str, Callable[[list[int]], int]] = {
    "min": min,
    "max": max,
    "next_power_of_2": lambda sizes: 1 << (max(sizes) - 1).bit_length(),
}


def occur_in(code: str) -> bool:
    """Tell whether the `launch` of a draft that has passed gate 1 reads any size."""
    launches = (it for it in ast.parse(code).body if getattr(it, "name", None) == "launch")
    nodes = (node for launch in launches for node in ast.walk(launch))
    return any(getattr(node, "attr", None) in ("shape", "stride", "numel") for node in nodes)


class ShapeReads(ast.NodeTransformer):
    """This puts numbers in their place, and in that of `FUNCTIONS`. It may raise ValueError."""

    def __init__(
        self, find: Callable[[str], Pointer | None], number: Callable[[ast.expr], int]
    ) -> None:
        self._find, self._number = find, number

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        pointer = self._find(ast.unparse(node.value)) if node.attr == "shape" else None
        return _make_tuple(pointer.shape) if pointer else node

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
        match self._find(owner), name, node.args:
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

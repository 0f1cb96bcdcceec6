"""Reads from a Triton kernel's source the constants that it compares a tensor's values with."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_OPERATORS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


@dataclass(frozen=True)
class Comparison:
    """An input's value is on the left of `operator`, and `constant` is on the right."""

    operator: str
    constant: int

    @property
    def is_equality(self) -> bool:
        return self.operator not in MIRRORED

    @property
    def values(self) -> tuple[int, ...]:
        """These are the constant or, for an inequality, the values on both sides of its edge."""
        if self.is_equality:
            return (self.constant,)
        return self.constant, self.constant + (1 if self.operator in ("le", "gt") else -1)


def find(kernel: ast.FunctionDef, pointer: str, scalars: Mapping[str, int]) -> list[Comparison]:
    """Return the comparisons of what is loaded through `pointer`. `scalars` has known names."""
    reader = _Reader(pointer, scalars)
    reader.visit(kernel)
    return reader.found


class _Reader(ast.NodeVisitor):
    def __init__(self, pointer: str, scalars: Mapping[str, int]) -> None:
        self.found: list[Comparison] = []
        self._pointers, self._loaded = {pointer}, set[str]()
        self._constants = dict(scalars)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        for name in (target.id for target in node.targets if isinstance(target, ast.Name)):
            constant = self._constant(node.value)
            self._constants.pop(name, None)
            if constant is not None:
                self._constants[name] = constant
            elif self._is_loaded(node.value):
                self._loaded.add(name)
            elif self._is_address(node.value):
                self._pointers.add(name)

    def visit_Compare(self, node: ast.Compare) -> None:
        self.generic_visit(node)
        if operator := _OPERATORS.get(type(node.ops[0])):
            left, right, mirrored = node.left, node.comparators[0], MIRRORED.get(operator, operator)
            for value, how, other in ((left, operator, right), (right, mirrored, left)):
                if self._is_loaded(value) and (constant := self._constant(other)) is not None:
                    self.found.append(Comparison(how, constant))

    def _constant(self, node: ast.expr) -> int | None:
        match _strip_casts(node):
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return self._constants.get(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return (positive := self._constant(operand)) and -positive
            case ast.Call(func=ast.Attribute(attr="full"), args=[_, filling, *_]):
                return self._constant(filling)
        return None

    def _is_loaded(self, node: ast.expr) -> bool:
        match _strip_casts(node):
            case ast.Name(id=name):
                return name in self._loaded
            case ast.Call(func=ast.Attribute(attr="load"), args=[address, *_]):
                return self._is_address(address)
            case ast.Call(func=ast.Attribute(attr="where"), args=[_, *choices]):
                return any(map(self._is_loaded, choices))
        return False

    def _is_address(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp):
            return self._is_address(node.left) or self._is_address(node.right)
        return isinstance(node, ast.Name) and node.id in self._pointers


def _strip_casts(node: ast.expr) -> ast.expr:
    match node:
        case (
            ast.Subscript(value=inner)
            | ast.Call(func=ast.Attribute(attr="to", value=inner))
            | ast.Call(func=ast.Attribute(attr="broadcast_to" | "reshape"), args=[inner, _])
        ):
            return _strip_casts(inner)
    return node

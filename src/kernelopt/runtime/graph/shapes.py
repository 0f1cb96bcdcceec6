"""Reads sizes, axes and numbers from a graph, without adding a guard."""

from typing import Any

import torch

from .conditions import require
from .nodes import get_argument, is_tensor, name_of, value_of

RESHAPES = ("flatten", "reshape", "unsqueeze", "view")
SYMBOLIC = (torch.SymInt, torch.SymFloat)


def to_expression(size: Any) -> Any:
    """Return a size as an integer or a sympy expression, to compare with no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def shape_of(node: object) -> tuple[Any, ...]:
    """Return a tensor's sizes, as `to_expression` gives them."""
    require(is_tensor(node), "an operand is not an ordinary tensor")
    return tuple(map(to_expression, value_of(node).shape))


def read_number(argument: object) -> Any:
    """Return a number, or what a symbolic one is in the call that is being compiled."""
    value = value_of(argument)
    number = value.node.hint if isinstance(value, SYMBOLIC) else value
    require(isinstance(number, (int, float)), "a number depends on a tensor's values")
    return number


def read_per_axis(node: Any, position: int, name: str, default: int) -> Any:
    """Return a convolution's argument for each axis. One value may stand for all."""
    given = get_argument(node, position, name, default)
    each = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    return each * int(name_of(node)[-2]) if len(each) == 1 else each


def find_swapped_axes(node: Any) -> set[int]:
    """Return the two axes that a node transposes, or none if it does something else."""
    name = name_of(node)
    target = getattr(node, "target", None)
    if target is torch.ops.aten.mT or (target is getattr and node.args[1] == "mT"):
        axes = [-2, -1]
    elif name in ("transpose", "swapaxes"):
        axes = [get_argument(node, 1, "dim0"), get_argument(node, 2, "dim1")]
    elif name == "permute" and len(node.args) > 1:
        order = node.args[1:] if len(node.args) > 2 else node.args[1]
        axes = [axis for at, axis in enumerate(order) if at != axis % len(order)]
    else:
        return set()
    if len(axes) != 2 or not all(isinstance(axis, int) for axis in axes):
        return set()
    return {axis % len(shape_of(node)) for axis in axes}


def is_reshape(node: Any) -> bool:
    """Tell whether the node keeps its elements in their order."""
    if name_of(node) == "getitem" and isinstance(node.args[1], tuple):
        return all(item in (None, ..., slice(None)) for item in node.args[1])
    is_named = name_of(node) in RESHAPES
    return is_named and value_of(node).dtype == value_of(node.args[0]).dtype

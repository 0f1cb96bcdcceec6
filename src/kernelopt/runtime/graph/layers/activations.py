"""Reads the activation that follows a node, as one call or as tanh GELU's formula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch.fx import Node

from ..nodes import get_argument, name_of

X, TANH = sympy.symbols("x tanh")
INNER = math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)
OUTER = 0.5 * X * (1 + TANH)
MAX_STEPS = 12


@dataclass(frozen=True)
class Activation:
    """Nothing else uses an activation's input, or any of its nodes but the last."""

    name: str  # relu, silu, gelu or tanh-gelu
    nodes: Sequence[Node]


def read_activation(source: Node) -> Activation | None:
    """Return the activation that is the only use of a node."""
    if len(source.users) != 1:
        return _read_formula(source)
    [user] = source.users
    name = name_of(user).removesuffix("_")
    if name not in ("relu", "silu", "gelu") or "out" in user.kwargs:
        return None
    is_tanh = name == "gelu" and get_argument(user, 1, "approximate") == "tanh"
    return Activation("tanh-gelu" if is_tanh else name, [user])


def _read_formula(source: Node) -> Activation | None:
    """Follow the arithmetic on a node as a polynomial, until it is tanh GELU."""
    known: dict[Node, Any] = {source: X}
    for _ in range(MAX_STEPS):
        waiting = {user for node in known for user in node.users} - known.keys()
        node = min(waiting, default=None)
        if not node or (expression := _evaluate(node, known)) is None:
            return None
        known[node] = expression
        if waiting == {node} and _is_close(expression, OUTER):
            return Activation("tanh-gelu", [*known][1:])
    return None


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node.kwargs or not all(
        it in known if isinstance(it, Node) else isinstance(it, (int, float))
        for it in node.args
    ):
        return None
    operands: list[Any] = [
        known[it] if isinstance(it, Node) else it for it in node.args
    ]
    match name_of(node), operands:
        case "add", [left, right]:
            return left + right
        case "mul", [left, right]:
            return left * right
        case "pow", [base, 2 | 3 as exponent]:
            return base ** int(exponent)
        case "tanh", [inner] if _is_close(inner, INNER):
            return TANH
    return None


def _is_close(left: Any, right: Any) -> bool:
    """Compare two polynomials' coefficients, to fp32's precision."""
    differences = sympy.expand(left - right).as_coefficients_dict().values()
    return all(it.is_finite and abs(it) < 1e-8 for it in differences)

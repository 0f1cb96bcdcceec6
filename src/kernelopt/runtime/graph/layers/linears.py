"""Reads linear layers, and the nodes that only continue their work."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..conditions import require
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..shapes import shape_of, to_expression

HALVES = (torch.float16, torch.bfloat16)
MIN_WEIGHTS = 1 << 17  # a smaller layer takes no longer than an empty launch


@dataclass(frozen=True)
class Linear:
    """This is a call of `torch.nn.functional.linear`."""

    node: Node
    input: Node
    weight: Node
    bias: Node | None

    @property
    def rows(self) -> Any:
        """This is the input's number of rows, which may be symbolic."""
        return math.prod(shape_of(self.input)[:-1])

    @property
    def size(self) -> Any:
        """This is the number of weights."""
        return math.prod(shape_of(self.weight))

    def require_plain(self) -> None:
        """Raise `NoMatch` unless it only infers, in one type, from a dense weight."""
        shape, output = shape_of(self.weight), value_of(self.node)
        require(not output.requires_grad, "it needs a gradient")
        require(len(shape) == 2, "its weight is no matrix")
        require(all(isinstance(size, int) for size in shape), "its width is dynamic")
        strides = [*map(to_expression, value_of(self.weight).stride())]
        require(strides == [shape[1], 1], "its weight is strided")
        require(
            not self.bias or shape_of(self.bias) == shape[:1], "its bias broadcasts"
        )
        dtypes = {
            value_of(node).dtype for node in (self.input, *list_parameters([self]))
        }
        require(dtypes == {output.dtype}, "autocast converts its operands")


def read_linear(node: Any) -> Linear | None:
    """Return the linear layer that a node calls, if it calls one."""
    if name_of(node) != "linear" or "out" in node.kwargs:
        return None
    names = enumerate(("input", "weight", "bias"))
    return Linear(node, *(get_argument(node, at, name) for at, name in names))


def find_siblings(layer: Linear) -> list[Linear]:
    """Return all the layers that have this one's input, itself included, in order."""
    found = filter(None, map(read_linear, sorted(layer.input.users)))
    return [other for other in found if other.input is layer.input]


def list_parameters(layers: Sequence[Linear]) -> list[Node]:
    """Return the layers' weights, and then the biases of those that have one."""
    return [*(it.weight for it in layers), *(it.bias for it in layers if it.bias)]


def take_parameters(layers: Sequence[Linear], given: Iterator[Any]) -> tuple[Any, Any]:
    """Take a form's inputs in that order, as weights and as biases or None."""
    return [next(given) for _ in layers], [it.bias and next(given) for it in layers]


def find_partner(node: Node, operation: str) -> tuple[Node, Node] | None:
    """Return the `operation` that alone uses a node, with an operand of its type."""
    if [*map(name_of, node.users)] != [operation]:
        return None
    [user] = node.users
    operands = [it for it in user.all_input_nodes if it is not node and is_tensor(it)]
    if len(user.args) != 2 or user.kwargs or len(operands) != 1:
        return None
    types = {(shape_of(it), value_of(it).dtype) for it in (node, *operands, user)}
    return (user, operands[0]) if len(types) == 1 else None

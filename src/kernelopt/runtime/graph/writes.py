"""Finds which nodes may write to which tensors, since Dynamo's graph has mutation."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .conditions import require
from .nodes import get_argument, is_tensor, name_of, value_of

IN_PLACE_OPERATORS = (
    *("iadd", "iand", "ifloordiv", "ilshift", "imatmul", "imod", "imul", "ior"),
    *("ipow", "irshift", "isub", "itruediv", "ixor", "setitem"),
)
# Torch's other functions, such as a checkpoint or a Triton launch, may do anything.
PLAIN_MODULES = (
    *("_operator", "torch", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    *("torch._tensor", "torch.functional", "torch.nn.functional"),
)


def is_in_place(node: Node) -> bool:
    """Tell whether the name of the call says that it changes its first argument."""
    name = name_of(node)
    if name.startswith("__") or getattr(node.target, "__module__", "") == "_operator":
        return name.strip("_") in IN_PLACE_OPERATORS
    return name.endswith("_")


def operation_of(node: Node) -> str:
    """Return one name for a call and for its in-place form."""
    name = name_of(node).strip("_")
    return name[1:] if name in IN_PLACE_OPERATORS[:-1] else name


class Writes:
    """This knows the order of a graph's nodes, and the writers of each storage."""

    def __init__(self, graph: Graph) -> None:
        """Read the graph as it is now."""
        self.nodes: list[Node] = list(graph.nodes)
        self.order = {node: at for at, node in enumerate(self.nodes)}
        self._writers: dict[object, list[Node]] = defaultdict(list)
        for node in self.nodes:
            written: list[Node] = []
            map_arg(_find_written(node), written.append)
            for tensor in filter(is_tensor, written):
                self._writers[value_of(tensor).untyped_storage()].append(node)

    def find_writers(self, tensor: Node) -> list[Node]:
        """Return the nodes that may write to the tensor, or to any view of it."""
        return self._writers[value_of(tensor).untyped_storage()]

    def find_between(self, tensor: Node, first: Node, last: Node) -> list[Node]:
        """Return those of the tensor's writers that run between two nodes."""
        span = range(self.order[first] + 1, self.order[last])
        return [node for node in self.find_writers(tensor) if self.order[node] in span]

    def is_returned(self, tensor: Node) -> bool:
        """Tell whether the tensor, or any view of it, leaves the graph."""
        results = filter(is_tensor, self.nodes[-1].all_input_nodes)
        storage = value_of(tensor).untyped_storage()
        return any(value_of(it).untyped_storage() is storage for it in results)

    def resolve(self, tensor: Any, reader: Node) -> Node:
        """Return the node that computed what `reader` finds in the tensor."""
        require(is_tensor(tensor), "an operand is not an ordinary tensor")
        last: Node = [tensor, *self.find_between(tensor, tensor, reader)][-1]
        require(value_of(last) is value_of(tensor), "a tensor is changed in part")
        return last


def _find_written(node: Node) -> Any:
    target: Any = node.target
    if not node.op.startswith("call") or target in (getattr, torch.ops.aten.mT):
        return ()
    if is_in_place(node):
        return node.args[:1] or node.kwargs
    if (
        node.op != "call_method"
        and getattr(target, "__module__", "") not in PLAIN_MODULES
    ):
        return node.args, node.kwargs
    if inspect.isfunction(target):
        names = list(inspect.signature(target).parameters)
        if "inplace" in names and get_argument(node, names.index("inplace"), "inplace"):
            return node.args[:1] or node.kwargs
    return node.kwargs.get("out", ())


def require_reverse_mode(writes: Writes, node: Node) -> None:
    """Raise `NoMatch` if tangents may reach the node, since fused kernels drop them."""
    earlier = writes.nodes[: writes.order[node]]
    has_tangents = any("_dual" in name_of(it) for it in earlier)
    require(not has_tangents, "it may need a forward derivative")

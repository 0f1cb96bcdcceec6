"""Reads the nodes of Dynamo's graph, which keeps each call as the user spelled it."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims"}  # torch takes these too


def name_of(node: object) -> str:
    """Return what a node calls, which is "add" for `a + b`, `a.add` and `torch.add`."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return str(node.target)
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_known = node.op == "call_function" and package in ("torch", "_operator")
    if not is_known or hasattr(node.target, "overloads"):
        return ""  # a custom operator may have any name
    return str(getattr(node.target, "__name__", ""))


def value_of(argument: object) -> Any:
    """Return a node's fake tensor or symbolic number. A constant is its own value."""
    if isinstance(argument, Node):
        return argument.meta.get("example_value")
    return argument


def is_tensor(argument: object) -> bool:
    """Tell whether it is an ordinary dense tensor."""
    value = value_of(argument)
    is_plain = type(value) is FakeTensor and not value.is_nested
    return is_plain and value.layout == torch.strided


def get_argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    """Return an argument that may be passed by position or by name."""
    if position < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, node.kwargs.get(NUMPY_NAMES.get(name, name), default))


def stream_of(node: Node) -> object:
    """Return the stream that the user's code chose for a node, if it chose one."""
    return node.meta.get("custom", {}).get("stream")

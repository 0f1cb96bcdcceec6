"""Reads an RMSNorm over the last axis, as torch's call or as it is written by hand."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..conditions import require
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..shapes import read_number, shape_of

CASTS = ("bfloat16", "float", "half", "to", "type", "type_as")
NO_NORM = "no RMSNorm comes before it"


@dataclass(frozen=True)
class RmsNorm:
    """This is source * rsqrt(mean(source ** 2) + eps) * gain."""

    source: Node
    gain: Node
    eps: float
    nodes: Collection[Node]


def read_rms_norm(output: Node, readers: Sequence[Node]) -> RmsNorm:
    """Return the norm that ends here and only `readers` use, or raise `NoMatch`."""
    chain = _Chain(output)
    source, gain, eps = chain.follow()
    require(shape_of(source) == shape_of(output), "its norm broadcasts")
    require(shape_of(gain) == shape_of(output)[-1:], "its gain is no vector")
    dtypes = {value_of(node).dtype for node in (source, gain, *chain.nodes)}
    require(
        dtypes <= {value_of(output).dtype, torch.float32}, "its norm has other types"
    )
    users = {user for node in chain.nodes for user in node.users}
    require(users <= {*chain.nodes, *readers}, "a part of its norm is used again")
    return RmsNorm(source, gain, float(read_number(eps)), chain.nodes)


class _Chain:
    """A chain walks back from a norm's output, and collects the nodes on its way."""

    def __init__(self, output: Node) -> None:
        self._output = output
        self.nodes: set[Node] = set()

    def follow(self) -> tuple[Any, Any, Any]:
        """Return the source, the gain and eps."""
        if name_of(call := self._uncast(self._output)) == "rms_norm":
            self.nodes.add(call)
            eps = get_argument(call, 3, "eps")
            require(eps is not None, "its norm's eps depends on the version of torch")
            return get_argument(call, 0, "input"), get_argument(call, 2, "weight"), eps
        gain, scaled = self._take_pair(call, "mul", "mul")
        source, root = self._take_pair(scaled, "mul", "rsqrt")
        eps, mean = self._take_pair(self._take(root, "rsqrt").args[0], "add", "mean")
        mean = self._take(mean, "mean")
        axes = get_argument(mean, 1, "dim")
        axes = [*axes] if isinstance(axes, (list, tuple)) else [axes]
        is_last = axes in ([-1], [len(shape_of(source)) - 1])
        require(is_last and get_argument(mean, 2, "keepdim"), "its norm has other axes")
        source = self._uncast(source)
        require(self._follow_square(mean.args[0]) is source, "it scales another tensor")
        return source, gain, eps

    def _follow_square(self, node: Any) -> Any:
        name = name_of(node := self._uncast(node))
        base, *rest = self._take(node, name).args
        is_square = (name, rest) in (("pow", [2]), ("square", []), ("mul", [base]))
        require(is_square, NO_NORM)
        return self._uncast(base)

    def _take_pair(self, node: Any, name: str, second: str) -> tuple[Any, Any]:
        """Return a commutative call's operands, with the call of `second` last."""
        node = self._take(node, name)
        require(len(node.args) == 2 and not node.kwargs, NO_NORM)
        left, right = node.args
        is_ordered = name_of(_trace_casts(right)[-1]) == second
        return (left, right) if is_ordered else (right, left)

    def _take(self, node: Any, name: str) -> Any:
        node = self._uncast(node)
        require(name and name_of(node) == name and node.args, NO_NORM)
        self.nodes.add(node)
        return node

    def _uncast(self, node: Any) -> Any:
        *casts, source = _trace_casts(node)
        self.nodes.update(casts)
        return source


def _trace_casts(node: Any) -> list[Any]:
    """Return the node, and each one that it was converted from in turn."""
    if name_of(node) not in CASTS or not is_tensor(node):
        return [node]
    before = node.args[0]
    is_local = value_of(before).device == value_of(node).device
    return [node, *_trace_casts(before)] if is_local else [node]

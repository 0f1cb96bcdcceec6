"""Reads attention that is written as two matmuls and a softmax."""

import re
from typing import Any, cast

import torch
from torch.fx import Node

from ..conditions import require
from ..nodes import get_argument, is_tensor, name_of, value_of
from ..shapes import find_swapped_axes, is_reshape, read_number, shape_of
from ..writes import Writes, is_in_place, operation_of
from .call import Attention, require_free_choice
from .heads import read_heads
from .masks import Mask, is_hiding

CASTS = ("bfloat16", "contiguous", "float", "half", "to", "type", "type_as")
PRODUCTS = ("bmm", "einsum", "matmul")
# The equations of `einsum` that multiply by a matrix, and by a transposed one.
PLAIN = re.compile(r"(\w+|\.\.\.)(\w)(\w),\1\3(\w)->\1\2\4")
TRANSPOSED = re.compile(r"(\w+|\.\.\.)(\w)(\w),\1(\w)\3->\1\2\4")


def read_by_hand(writes: Writes, node: Node) -> Attention | None:
    """Return the attention if the node multiplies a softmax of scores by values."""
    if name_of(node) not in PRODUCTS or not (operands := _read_product(node, PLAIN)):
        return None
    chain = _Chain(writes, node)
    if not chain.follow_weights(operands[0]):
        return None
    query, key = chain.follow_scores()
    value = operands[1]
    if query not in (key, value):
        query = chain.follow_query(query)
    shape = shape_of(chain.nodes[1])
    leading = {shape_of(it)[:-2] for it in (query, key, value, node)}
    require(leading == {shape[:-2]} and len(shape) in (3, 4), "it broadcasts")
    chain.require_private(shape)
    attention = Attention(
        *(writes, node, (*chain.nodes, *chain.others), query),
        *(*read_heads(key, value), tuple(reversed(chain.masks)), chain.scale),
        is_manual=True,
    )
    require_free_choice(attention)
    return attention


def _read_product(node: Any, equation: re.Pattern[str]) -> Any:
    """Return the two operands of a matmul, or of an `einsum` with that equation."""
    if name_of(node) != "einsum":
        return node.args if len(node.args) == 2 and not node.kwargs else None
    text = str(node.args[0]).replace(" ", "")
    found = equation.fullmatch(text) if len(node.args) == 3 else None
    letters = "".join(found.groups()).replace(".", "") if found else ""
    return node.args[1:] if letters and len(set(letters)) == len(letters) else None


class _Chain:
    """This walks back from the second matmul to the first."""

    def __init__(self, writes: Writes, output: Node) -> None:
        self._writes = writes
        self.nodes: list[Any] = [output]
        self.others: list[Node] = []  # of another shape than the scores
        self.masks: list[Mask] = []
        self.scale = 1.0

    def _step(self, tensor: Any) -> str:
        last = self.nodes[-1]
        require(not is_in_place(last) or tensor is last.args[0], "it changes its mask")
        self.nodes.append(self._writes.resolve(tensor, last))
        return operation_of(self.nodes[-1])

    def _step_to_input(self) -> str:
        return self._step(get_argument(self.nodes[-1], 0, "input"))

    def follow_weights(self, weights: Any) -> bool:
        """Walk back to a softmax, and tell whether there is one."""
        name = self._step(weights)
        while name in (*CASTS, "dropout"):
            name = self._step_to_input()
        for node in (node for node in self.nodes if operation_of(node) == "dropout"):
            is_training = get_argument(node, 2, "training", True)
            chance = read_number(get_argument(node, 1, "p", 0.5))
            require(not (is_training and chance), "it would draw other random numbers")
        if name != "softmax":
            return False
        last = len(shape_of(self.nodes[-1])) - 1
        axis = get_argument(self.nodes[-1], 1, "dim")
        require(axis in (-1, last), "its softmax is over another axis")
        return True

    def follow_scores(self) -> tuple[Node, Node]:
        """Walk back to the first matmul, and return the query and the key."""
        name = self._step_to_input()
        while name not in PRODUCTS:
            node = self.nodes[-1]
            if name in CASTS:
                name = self._step_to_input()
            elif name in ("div", "mul", "truediv"):
                name = self._step(self._read_scale(node, divides=name != "mul"))
            elif is_reshape(node):
                name = self._step(self._read_window_mask(node))
            else:
                name = self._step(self._read_mask(node, name))
        product = self.nodes[-1]
        is_same_type = value_of(product).dtype == value_of(self.nodes[0]).dtype
        require(is_same_type, "its two matmuls have different types")
        operands = _read_product(product, TRANSPOSED)
        require(operands, "its scores are no product of queries and keys")
        query, key = operands
        if name == "einsum":
            return query, key
        rank = len(shape_of(key))
        require(
            find_swapped_axes(key) == {rank - 2, rank - 1}, "no keys are transposed"
        )
        self.others.append(key)
        return query, get_argument(key, 0, "input")

    def follow_query(self, query: Node) -> Node:
        """Return the query before its scale, which would cost a pass of its own."""
        if name_of(query) != "mul" or len(query.users) > 1 or query.kwargs:
            return query
        source, factor = query.args
        is_scale = isinstance(factor, float) and factor > 0
        if not is_scale or value_of(source).dtype != value_of(query).dtype:
            return query
        self.others.append(query)
        self.scale *= read_number(factor)
        return cast(Node, source)

    def _read_window_mask(self, merged: Any) -> Any:
        """Read a mask that is added to the scores with their batch split in two."""
        added = merged.args[0]
        is_sum = name_of(added) == "add" and len(added.args) == 2 and not added.kwargs
        require(is_sum and self.scale == 1, f"{merged} changes its scores")
        shape = shape_of(added)
        split, mask = sorted(added.args, key=lambda it: shape_of(it) != shape)
        is_split = is_reshape(split) and shape_of(split) == shape and len(shape) == 5
        require(
            is_split and shape[2:] == shape_of(merged)[1:], "it regroups its scores"
        )
        require(shape_of(mask)[:-4] in ((), (1,)), "its mask differs between images")
        require(value_of(mask).is_floating_point(), "it adds no mask")
        is_private = len(split.users) == len(added.users) == 1
        require(is_private, "its weights are used")
        require(
            not self._writes.find_between(split, split, merged), "its scores change"
        )
        require(value_of(added).dtype != torch.float64, "it computes in float64")
        self.others += [added, split]
        self.masks.append(Mask(mask, added, "add", is_windowed=True))
        return split.args[0]

    def _read_scale(self, node: Any, *, divides: bool) -> Any:
        require(len(node.args) == 2 and not node.kwargs, "its scale has options")
        scores, factor = (
            node.args if divides or is_tensor(node.args[0]) else node.args[::-1]
        )
        require(not isinstance(value_of(factor), torch.SymInt), "its scale is a size")
        factor = read_number(factor)
        require(factor > 0, "its scale is not positive")
        self.scale *= 1 / factor if divides else factor
        return scores

    def _read_mask(self, node: Any, name: str) -> Any:
        require(self.scale == 1, "it scales its mask")
        if name == "add" and len(node.args) == 2 and not node.kwargs:
            scores, mask = sorted(node.args, key=self._count_steps_to_product)
            require(
                shape_of(mask) and value_of(mask).is_floating_point(), "it adds no mask"
            )
            self.masks.append(Mask(mask, node, "add"))
            return scores
        if name == "masked_fill":
            scores, mask = node.args[0], get_argument(node, 1, "mask")
            fill, hides = get_argument(node, 2, "value"), True
        else:
            is_where = name == "where" and node.op == "call_function"
            require(is_where and len(node.args) == 3, f"{node} changes its scores")
            mask = node.args[0]
            scores, fill = sorted(node.args[1:], key=self._count_steps_to_product)
            hides = fill is node.args[1]
        self.masks.append(
            Mask(mask, node, "hide" if hides else "keep", self._read_fill(fill, node))
        )
        return scores

    def _read_fill(self, fill: Any, reader: Node) -> float:
        while is_tensor(fill):
            fill = self._writes.resolve(fill, reader)
            require(name_of(fill) in ("full", "tensor"), "it fills in a tensor")
            require(value_of(fill).dtype == value_of(reader).dtype, "its fill is cast")
            fill, reader = get_argument(fill, int(name_of(fill) == "full"), ""), fill
        # The splice guards only on floats that the match's own nodes read.
        is_guarded = reader in self.nodes and isinstance(value_of(fill), torch.SymFloat)
        require(is_guarded or not isinstance(fill, Node), "its fill may change")
        number = float(read_number(fill))
        require(
            is_hiding(number, value_of(reader).dtype), "its fill may not hide a score"
        )
        return number

    @staticmethod
    def _count_steps_to_product(operand: Any) -> float:
        """Tell the scores from a mask: they lead to a matmul, and sooner."""
        for count in range(8):
            if name_of(operand) in PRODUCTS:
                return count
            tensors = filter(is_tensor, getattr(operand, "all_input_nodes", ()))
            same = (it for it in tensors if shape_of(it) == shape_of(operand))
            operand = next(
                (it for it in same if value_of(it).is_floating_point()), None
            )
        return float("inf")

    def require_private(self, shape: tuple[Any, ...]) -> None:
        """Raise `NoMatch` if the scores change shape, or anything else reads them."""
        for node in self.nodes[1:]:
            require(shape_of(node) == shape, "a mask is larger than its scores")
            require(value_of(node).is_floating_point(), "its scores are rounded")
            require(value_of(node).dtype != torch.float64, "it computes in float64")
            others = set(node.users) - {*self.nodes, *self.others}
            require(
                all(name_of(user) == "size" for user in others), "its weights are used"
            )

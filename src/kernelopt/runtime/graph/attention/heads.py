"""Finds keys and values whose heads are copied, once for each query head of a group."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ..nodes import get_argument, is_tensor, name_of
from ..shapes import find_swapped_axes, is_reshape, shape_of


@dataclass(frozen=True)
class Heads:
    """These are keys or values as they were before the copy, if there is one."""

    source: Node
    copies: int = 1
    is_transposed: bool = False  # the source has its positions before its heads
    nodes: tuple[Node, ...] = ()  # that make the copy

    def arrange(self, source: Any, *, repeats: bool) -> Any:
        """Return the source with its heads first, and with or without the copies."""
        heads = source.transpose(1, 2) if self.is_transposed else source
        if repeats and self.copies > 1:
            return heads.repeat_interleave(self.copies, dim=1)
        return heads


def read_heads(key: Node, value: Node) -> tuple[Heads, Heads]:
    """Look through the copies, if keys and values have the same."""
    keys, values = _find_copy(key), _find_copy(value)
    if keys and values and keys.copies == values.copies:
        return keys, values
    return Heads(key), Heads(value)


def _find_copy(node: Any) -> Heads | None:
    if len(shape_of(node)) != 4:
        return None
    nodes, axis = [], 1
    while name_of(node) == "contiguous" or find_swapped_axes(node) == {1, 2}:
        axis = axis if name_of(node) == "contiguous" else 3 - axis
        nodes.append(node)
        node = get_argument(node, 0, "input")
    if name_of(node) == "repeat_interleave":
        copies, along = get_argument(node, 1, "repeats"), get_argument(node, 2, "dim")
        chain = [node] if along in (axis, axis - 4) else []
    else:
        copies, chain = _follow_expansion(node, axis)
    if not chain or not isinstance(copies, int) or copies < 2:
        return None
    source = get_argument(chain[-1], 0, "input")
    return Heads(source, copies, axis == 2, (*nodes, *chain))


def _follow_expansion(node: Any, axis: int) -> tuple[Any, list[Node]]:
    """Match a new axis after the heads, which is expanded and then merged with them."""
    chain = [node]
    while len(chain) < 5 and chain[-1].args and is_tensor(chain[-1].args[0]):
        chain.append(chain[-1].args[0])
    steps = [each for each in chain if name_of(each) not in ("clone", "contiguous")]
    if len(steps) < 3 or steps[0] is not node or steps[2] is chain[-1]:
        return 1, []
    merged, expanded, widened = steps[:3]
    if not (is_reshape(merged) and is_reshape(widened)):
        return 1, []
    shape = shape_of(widened.args[0])
    if name_of(expanded) not in ("expand", "repeat") or len(shape_of(expanded)) != 5:
        return 1, []
    copies, before, after = (
        shape_of(expanded)[axis + 1],
        shape[: axis + 1],
        shape[axis + 1 :],
    )
    is_interleaved = len(shape) == 4 and [*map(shape_of, steps[:3])] == [
        (*before[:-1], before[-1] * copies, *after),
        (*before, copies, *after),
        (*before, 1, *after),
    ]
    return copies, chain[: chain.index(widened) + 1] if is_interleaved else []

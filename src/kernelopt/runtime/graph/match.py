"""Defines what a rule returns: a match in a graph, and forms to replace it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from .nodes import name_of, value_of
from .shapes import find_swapped_axes, read_number


@dataclass(frozen=True)
class Form:
    """A form computes a match's output from its inputs in another way."""

    name: str
    description: str  # a sentence that tells an author how to make the change by hand
    compute: Callable[..., Any]  # is traced, so it cannot branch on a tensor or a size


@dataclass(frozen=True)
class Match:
    """A match is a part of a graph. Its forms run where its first output was."""

    output: Node
    nodes: Sequence[Node]  # all that compute it from the inputs
    inputs: Sequence[Node]  # the nodes' other tensors must be proven constant
    forms: Sequence[Form]  # the likeliest first
    parameters: Sequence[object]  # what tells it from other matches of the same types
    shared: Sequence[Node] = ()  # inputs whose preparation serves many layers
    rule: str = ""
    later_outputs: Sequence[Node] = ()  # in order; a form then returns all its outputs
    may_be_padded: Sequence[Node] = ()  # inputs of which forms ignore further columns
    is_stored: bool = True  # or else a copy of its output fuses with what reads that
    changes_library_calls: bool = True  # or else it is tried under `keep` too

    @property
    def outputs(self) -> tuple[Node, ...]:
        """These are the nodes that a form's results replace."""
        return (self.output, *self.later_outputs)

    @property
    def guard(self) -> str:
        """Equal guards mean the same computation, but for its sizes."""
        tensors = map(value_of, (*self.inputs, *self.outputs))
        types = [
            (str(t.dtype), t.ndim, t.requires_grad, t.device.type) for t in tensors
        ]
        text = json.dumps([self.rule, self.parameters, types])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def sizes(self) -> list[Any]:
        """These are the sizes of all inputs, of which some may be symbolic."""
        return [size for node in self.inputs for size in value_of(node).shape]

    def trace(self, form: Form, *, lays_out: bool = True) -> Graph:
        """Return the form as a graph, whose outputs are laid out as the match's are."""
        graph = Graph()
        tracer = GraphAppendingTracer(graph)
        names = (f"input_{at}" for at in range(len(self.inputs)))
        result = form.compute(*(Proxy(graph.placeholder(n), tracer) for n in names))
        results = zip(
            result if self.later_outputs else [result], self.outputs, strict=True
        )
        outputs = (_lay_out(*pair) if lays_out else pair[0] for pair in results)
        graph.output(tuple(output.node for output in outputs))
        return graph


def _lay_out(result: Any, output: Node) -> Any:
    """Later nodes were traced for the output's strides, and may take views of it."""
    strides = [read_number(step) for step in value_of(output).stride()]
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    if not value_of(output).requires_grad:  # or the copy protects a saved tensor
        order = _find_copied_order(output) or order
    back = [order.index(axis) for axis in range(len(order))]
    return result.permute(order).contiguous().permute(back)


def _find_copied_order(output: Node) -> list[int] | None:
    """If the output is only transposed and copied, return the order of that copy."""
    turned = next(iter(output.users)) if len(output.users) == 1 else output
    if not (axes := find_swapped_axes(turned)) or len(turned.users) != 1:
        return None
    [copy] = turned.users
    if turned is output or name_of(copy) not in ("contiguous", "flatten", "reshape"):
        return None
    if value_of(copy).untyped_storage() is value_of(output).untyped_storage():
        return None
    rank = value_of(output).ndim
    return [sum(axes) - axis if axis in axes else axis for axis in range(rank)]

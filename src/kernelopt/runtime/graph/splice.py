"""Puts forms in the place of their matches."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, map_arg

from .match import Form, Match
from .nodes import is_tensor, name_of, stream_of, value_of
from .shapes import shape_of
from .writes import Writes

# Each layer of a model may build the same mask again with one of these.
REBUILDS = ("add", "masked_fill", "where")
KEPT_META = ("custom", "nn_module_stack", "source_fn_stack", "stack_trace")


class Splicer:
    """A splicer rewrites the matches of one graph, from the first to the last."""

    def __init__(self, graph: Graph, writes: Writes) -> None:
        """Take the graph, and its writes as they were when the matches were found."""
        self._graph, self._writes = graph, writes
        self._replaced: dict[Node, Node] = {}
        self._shared: dict[str, Node] = {}  # by the text of their calls
        self._ours: set[Node] = set()  # those among them, and their inputs

    def splice(self, match: Match, form: Form) -> bool:
        """Replace the match, unless it overlaps one that is replaced already."""
        if not self._replaced.keys().isdisjoint(match.nodes):
            return False
        inputs = [self._find_input(match, node) for node in match.inputs]
        with self._graph.inserting_before(match.output):
            results = self._insert(match.trace(form), inputs, match)
        for node in match.nodes:
            for number in map(value_of, node.all_input_nodes):
                if isinstance(number, torch.SymFloat):
                    float(number)  # this guards on it, since the form has it built in
        for output, result in zip(match.outputs, results, strict=True):
            output.replace_all_uses_with(result)
            self._replaced[output] = result
        for node in sorted(set(match.nodes), key=self._writes.order.__getitem__)[::-1]:
            if not node.users:
                self._graph.erase_node(node)
        return True

    def _find_input(self, match: Match, node: Node) -> Node:
        if node in self._replaced and node in match.may_be_padded:
            return _find_padded(self._replaced[node])
        if node in self._replaced or node not in match.shared:
            return self._replaced.get(node, node)
        tensors = filter(is_tensor, (node, *node.all_input_nodes))
        if any(
            self._writes.find_between(t, t, self._writes.nodes[-1]) for t in tensors
        ):
            return node
        node = self._shared.setdefault(identify_shared(node), node)
        self._ours.add(node)
        return node

    def _insert(self, form: Graph, inputs: list[Node], match: Match) -> list[Node]:
        """Copy the form in, once it has run on fake tensors without a fault."""
        *nodes, last = form.nodes
        values = dict(zip(nodes, map(value_of, inputs), strict=False))
        output, expected = match.output, [*map(value_of, match.outputs)]
        with (
            expected[0].fake_mode,
            enable_python_dispatcher(),  # without it, some operations guard on sizes
            torch.autocast(expected[0].device.type, enabled=False),
            torch.set_grad_enabled(any(it.requires_grad for it in expected)),
        ):
            for node in nodes[len(inputs) :]:
                values[node] = _call(node, values)
        for node, value in values.items():
            node.meta["example_value"] = value
        results = last.args[0]
        if [*map(_type_of, results)] != [*map(_type_of, match.outputs)]:
            raise TypeError(f"the form of {output} has another shape or type")
        copies = dict(zip(nodes, inputs, strict=False))
        for node in nodes[len(inputs) :]:
            copy = self._graph.node_copy(node, copies.__getitem__)
            copy.meta |= {
                key: output.meta[key] for key in KEPT_META if key in output.meta
            }
            copies[node] = self._share(copy)
        return [copies[result] for result in results]

    def _share(self, node: Node) -> Node:
        """Return the first node that prepares a shared input as this one does."""
        if not self._ours.issuperset(node.all_input_nodes):
            return node
        earlier = self._shared.setdefault(_describe(node), node)
        if earlier is not node:
            self._graph.erase_node(node)
        self._ours.add(earlier)
        return earlier


def _find_padded(result: Any) -> Node:
    """If a form's result is a copy of some tensor's first columns, return that."""
    cut = result.args[0].args[0].args[0]  # as it was before it was laid out
    is_cut = name_of(cut) == "narrow" and cut.args[1:3] == (-1, 0)
    padded: Node = cut.args[0] if is_cut else result
    return padded


def identify_shared(node: Node) -> str:
    """Return a text that is the same for shared inputs which are prepared only once."""
    return _describe(node) if name_of(node) in REBUILDS else node.name


def _type_of(node: Node) -> object:
    return shape_of(node), value_of(node).dtype


def _describe(node: Node) -> str:
    value, call = value_of(node), (node.target, node.args, node.kwargs)
    return repr((*call, stream_of(node), value.dtype, value.requires_grad))


def _call(node: Any, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)

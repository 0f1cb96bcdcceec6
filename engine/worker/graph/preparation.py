"""Sets apart what a form makes of its shared inputs, which a model computes once for all layers."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, cast

from torch import fx
from torch.fx.passes.split_module import split_module

from kernelopt.runtime.graph.nodes import name_of

Function = Callable[..., Any]

VIEWS = {"getitem", "squeeze", "unsqueeze"}


def prepare_once(
    form: fx.GraphModule,
    are_shared: Sequence[bool],
    compile_graph: Callable[[fx.GraphModule], Function],
) -> Function | None:
    """Return the form with its preparation kept from the first call, or None if it has none."""
    inputs = set(compress(form.graph.find_nodes(op="placeholder"), are_shared))
    prepared: set[fx.Node] = set()
    for node in form.graph.nodes:
        if node.all_input_nodes and set(node.all_input_nodes) <= inputs | prepared:
            prepared.add(node)
    if all(name_of(node) in VIEWS for node in prepared):
        return None
    parts: Any = split_module(form, form, lambda node: int(node not in prepared))
    prepare, rest, kept = parts.submod_0, parts.submod_1, list[Any]()

    def recall(*tensors: Any) -> Any:
        if not kept:
            kept.append(prepare(*tensors))
        return kept[0]

    del parts.submod_0, parts.submod_1
    vars(parts).update(submod_0=recall, submod_1=compile_graph(rest))
    return cast(Function, parts)

"""Runs linear layers on one input in one launch, if none of them fills the GPU."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..conditions import require
from ..layers import linears
from ..layers.activations import read_activation
from ..layers.projection import MAX_LAYERS, MAX_SKINNY_ROWS, Tile, project
from ..match import Form, Match
from ..nodes import value_of
from ..operators import can_launch
from ..writes import Writes, require_reverse_mode

MAX_PRODUCTS = 1 << 31  # beyond this, cuBLAS is faster even with a launch for each
TILES = {"small": Tile(64, 128, 64, 4, 3), "large": Tile(128, 128, 64, 8, 3)}


def match(writes: Writes, node: Node) -> Match | None:
    """Match two or three layers with many rows, at the first of them."""
    first = linears.read_linear(node)
    layers = linears.find_siblings(first) if first and can_launch(node) else []
    if not 1 < len(layers) <= MAX_LAYERS or layers[0] != first:
        return None
    rows, nodes = layers[0].rows, [layer.node for layer in layers]
    require(isinstance(rows, int), "its number of rows is dynamic")
    if rows <= MAX_SKINNY_ROWS:
        return None
    for layer in layers:
        layer.require_plain()
    require(value_of(node).dtype in linears.HALVES, "tensor cores would round its type")
    size = sum(layer.size for layer in layers)
    require(size >= linears.MIN_WEIGHTS, "its weights are small")
    require(rows * size <= MAX_PRODUCTS, "each of its layers fills the GPU")
    has_epilogue = any(it.bias and read_activation(it.node) for it in layers)
    require(not has_epilogue, "a layer may take its activation as an epilogue")
    require_reverse_mode(writes, nodes[-1])
    change = f"These {len(layers)} linear layers share an input: run them as one."
    return Match(
        output=node,
        later_outputs=nodes[1:],
        nodes=nodes,
        inputs=[layers[0].input, *linears.list_parameters(layers)],
        forms=[
            Form(name, change, functools.partial(_compute, layers, tile))
            for name, tile in TILES.items()
        ],
        parameters=[bool(layer.bias) for layer in layers],
    )


def _compute(layers: Sequence[linears.Linear], tile: Tile, x: Any, *given: Any) -> Any:
    outputs = project(x, *linears.take_parameters(layers, iter(given)), [*tile])
    return [outputs[at] for at in range(len(layers))]

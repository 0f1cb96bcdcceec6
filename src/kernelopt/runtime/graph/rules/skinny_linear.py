"""Streams the weights of linear layers with few rows, as in decoding."""

import functools
import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch.fx import Node

from ..conditions import NoMatch, require
from ..layers import linears
from ..layers.activations import Activation, read_activation
from ..layers.linears import Linear
from ..layers.projection import MAX_LAYERS, MAX_SKINNY_ROWS, Tile, project
from ..layers.rms_norm import RmsNorm, read_rms_norm
from ..match import Form, Match
from ..nodes import name_of, value_of
from ..operators import can_launch
from ..shapes import shape_of
from ..writes import Writes, require_reverse_mode

PRODUCTS = ("addmm", "conv1d", "conv2d", "conv3d", "linear")
MIN_PROGRAMS = 128  # with fewer, some SMs of a large GPU would read nothing
MAX_SPLIT_K = 4
FP16_OVERFLOW = 65520.0

log = logging.getLogger("kernelopt")
_is_decoding = weakref.WeakKeyDictionary[Writes, bool]()


@dataclass
class _Launch:
    """These are the layers of one launch, and the work around them that it takes on."""

    layers: Sequence[Linear]
    activation: Activation | None = None
    product: Node | None = None  # of the first layer's activation and the second layer
    addition: Node | None = None  # of the only layer and the residual
    residual: Node | None = None
    norm: RmsNorm | None = None


def match(writes: Writes, node: Node) -> Match | None:
    """Match the layers of one launch, at the first of them."""
    layer = linears.read_linear(node)
    if not layer or not _has_few_rows(layer) or not can_launch(node):
        return None
    launches = _divide(linears.find_siblings(layer))
    if not (launch := next((it for it in launches if it.layers[0] == layer), None)):
        return None
    for each in launch.layers:
        each.require_plain()
    dtype, size = value_of(node).dtype, sum(it.size for it in launch.layers)
    dtypes = (*linears.HALVES, torch.float32) if layer.rows == 1 else linears.HALVES
    require(dtype in dtypes, "tensor cores would round its type")
    require(size >= linears.MIN_WEIGHTS, "its weights are small")
    if writes not in _is_decoding:
        _is_decoding[writes] = _is_mostly_skinny(writes.nodes)
    require(_is_decoding[writes], "the graph's time goes to larger products")
    require_reverse_mode(writes, launch.layers[-1].node)
    # The prologue rounds less than torch does, so fp16 would overflow at other places.
    if layer.rows == 1 and dtype != torch.float16:
        try:
            launch.norm = read_rms_norm(layer.input, [it.node for it in launch.layers])
        except NoMatch as reason:
            log.debug("%s gets no prologue: %s", node, reason)
    return _build_match(launch)


def _has_few_rows(layer: Linear | None) -> bool:
    """A dynamic graph may also serve a long prompt, at which these kernels lose."""
    return bool(layer and isinstance(layer.rows, int) and layer.rows <= MAX_SKINNY_ROWS)


def _is_mostly_skinny(nodes: Sequence[Node]) -> bool:
    """Tell a step of decoding from a larger call that merely ends in a skinny head."""
    products = [linears.read_linear(it) for it in nodes if name_of(it) in PRODUCTS]
    return 2 * sum(map(_has_few_rows, products)) > len(products)


def _divide(layers: Sequence[Linear]) -> list[_Launch]:
    """Divide the layers of one input among launches. Gated pairs come first."""
    launches, left = [], {layer.node: layer for layer in layers}
    for gate in layers:
        activation = read_activation(gate.node)
        found = activation and linears.find_partner(activation.nodes[-1], "mul")
        if found and found[1] in left and len(found[1].users) == 1:
            pair = left.pop(gate.node), left.pop(found[1])
            launches.append(_Launch(pair, activation, product=found[0]))
    rest = [*left.values()]
    for group in (rest[at : at + MAX_LAYERS] for at in range(0, len(rest), MAX_LAYERS)):
        launches.append(launch := _Launch(group))
        if len(group) == 1:
            launch.activation = read_activation(node := group[0].node)
            found = linears.find_partner(node, "add")
            # Of two layers that are added, only the later takes the sum.
            if found and found[1] < node and not value_of(found[0]).requires_grad:
                launch.addition, launch.residual = found
    return launches


def _choose_tile(launch: _Launch) -> Tile:
    """Return the launch's config, or raise `NoMatch` if cuBLAS is as good as any."""
    first, *others = launch.layers
    width, depth = shape_of(first.weight)
    if first.rows == 1:
        # More columns share the norm's work. Each thread loads one vector of each.
        warps = 8 if depth > 4096 else 4
        return Tile(1, 4 if launch.norm else 2, 256 * warps, warps)
    block_m = max(16, triton.next_power_of_2(first.rows))
    tile = Tile(block_m, 64, 128, 4, num_stages=4 if block_m < 64 else 3)
    if others or launch.activation:
        return tile
    split_k = min(MAX_SPLIT_K, MIN_PROGRAMS // triton.cdiv(width, tile.block_n))
    require(split_k > 1, "it fills the GPU alone")
    return tile._replace(split_k=split_k)


def _build_match(launch: _Launch) -> Match:
    layers, activation, norm = launch.layers, launch.activation, launch.norm
    nodes = [layer.node for layer in layers]
    after = [*(activation.nodes if activation else ())]
    after += filter(None, [launch.product, launch.addition])
    output, *later_outputs = after[-1:] or nodes
    inputs = [norm.source, norm.gain] if norm else [layers[0].input]
    inputs += [*linears.list_parameters(layers), *filter(None, [launch.residual])]
    tile = _choose_tile(launch)
    compute = _compute if tile.split_k == 1 else _compute_in_parts
    form = Form("streamed", _describe(launch), functools.partial(compute, launch, tile))
    return Match(
        output=output,
        later_outputs=later_outputs,
        nodes=[*(norm.nodes if norm else ()), *nodes, *after],
        inputs=inputs,
        forms=[form],
        parameters=[
            *([bool(layer.bias) for layer in layers], norm and norm.eps),
            *(
                activation and activation.name,
                bool(launch.product),
                bool(launch.addition),
            ),
        ],
    )


def _describe(launch: _Launch) -> str:
    subject = f"These {len(launch.layers)} linear layers share an input of few rows"
    if len(launch.layers) == 1:
        width, depth = shape_of(launch.layers[0].weight)
        subject = f"This linear layer, from {depth} to {width} features, has few rows"
    parts = {
        "the RMSNorm": launch.norm,
        "the activation": launch.activation,
        "the residual": launch.residual,
    }
    fused = " and ".join(name for name, part in parts.items() if part)
    return f"{subject}: stream the weights in one kernel{fused and ', with '}{fused}."


def _compute(launch: _Launch, tile: Tile, x: Any, *tensors: Any) -> Any:
    given, is_gated = iter(tensors), bool(launch.product)
    gain, eps = (next(given), launch.norm.eps) if launch.norm else (None, 0.0)
    weights, biases = linears.take_parameters(launch.layers, given)
    activation = launch.activation.name if launch.activation else ""
    options = gain, eps, activation, is_gated, next(given, None)
    outputs = project(x, weights, biases, [*tile], *options)
    if is_gated or len(weights) == 1:
        return outputs[0]
    return [outputs[at] for at in range(len(weights))]


def _compute_in_parts(launch: _Launch, tile: Tile, x: Any, *tensors: Any) -> Any:
    """Leave split-K's last sum to Inductor, which fuses it into the next kernel."""
    given, dtype = iter(tensors), value_of(launch.layers[0].node).dtype
    weights, [bias] = linears.take_parameters(launch.layers, given)
    total = project(x, weights, [None], [*tile])[0].sum(0)
    if bias is not None:
        total = total + bias
    if dtype == torch.float16:  # Inductor would not round it, and so hide an overflow
        total = torch.where(total.abs() < FP16_OVERFLOW, total, total * math.inf)
    return (total + next(given) if launch.residual else total).to(dtype)

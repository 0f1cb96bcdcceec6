"""Lets cuBLASLt apply ReLU or tanh GELU, which saves a pass over a layer's output."""

import math
from typing import Any

import torch
from torch.fx import Node

from ..conditions import require
from ..layers.activations import read_activation
from ..layers.linears import HALVES, read_linear
from ..match import Form, Match
from ..nodes import name_of, value_of
from ..shapes import read_number, shape_of
from ..writes import Writes, operation_of, require_reverse_mode

CHANGE = (
    "This activation takes a pass of its own over a linear layer's output: "
    "call torch._addmm_activation."
)
MIN_OUTPUTS = 1 << 20


def match(writes: Writes, node: Node) -> Match | None:
    """Match a linear layer with a bias, or `addmm`, and its activation."""
    nodes, is_linear = [node], name_of(node) == "linear"
    if layer := read_linear(node):
        inputs: Any = (layer.bias, layer.input, layer.weight)
    elif name_of(node) == "addmm" and len(node.args) == 3 and not node.kwargs:
        inputs = node.args
        if [*map(name_of, node.users)] in (["view"], ["reshape"]):
            nodes += node.users
    else:
        return None
    activation = read_activation(nodes[-1])
    if not activation or activation.name not in ("relu", "tanh-gelu"):
        return None
    output, is_gelu = activation.nodes[-1], activation.name == "tanh-gelu"
    value, shape = value_of(output), shape_of(output)
    require(not value.requires_grad, "the fused call has no gradient")
    require(value.is_cuda or not is_gelu, "on a CPU the fused call has the exact GELU")
    require(inputs[0] and shape_of(inputs[0]) == shape[-1:], "it has no vector as bias")
    require(len(shape_of(inputs[2])) == 2, "its weight is no matrix")
    dtypes = {value_of(it).dtype for it in (*inputs, output)}
    require(len(dtypes) == 1 and value.dtype in HALVES, "it is not all in 16 bits")
    require(math.prod(map(read_number, value.shape)) >= MIN_OUTPUTS, "it is small")
    is_free = any(operation_of(user) in ("add", "mul") for user in output.users)
    require(not is_free, "the activation is fused with what follows it")
    is_static = all(isinstance(size, int) for size in shape)
    require(is_static or len(nodes) == 1, "its view has dynamic sizes")
    require_reverse_mode(writes, node)

    def compute(bias: Any, x: Any, weight: Any) -> Any:
        rows, factor = x.reshape(-1, x.size(-1)), weight.t() if is_linear else weight
        result = torch._addmm_activation(bias, rows, factor, use_gelu=is_gelu)
        if len(nodes) > 1:
            return result.view(shape)
        return result.view(*(x.size(axis) for axis in range(len(shape) - 1)), -1)

    forms = [Form("epilogue", CHANGE, compute)]
    parameters = [activation.name, is_linear]
    return Match(output, [*nodes, *activation.nodes], inputs, forms, parameters)

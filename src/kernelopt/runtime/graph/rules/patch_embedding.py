"""Computes a convolution whose windows tile its input as a copy and a matmul.

cuDNN has no good kernel for a large window over few channels, nor for its gradient.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from ...library import allows_tf32
from ..conditions import require
from ..match import Form, Match
from ..nodes import get_argument, name_of, value_of
from ..shapes import read_per_axis, shape_of, to_expression
from ..writes import Writes

CHANGE = (
    "The convolution's stride equals its kernel: "
    "reshape its input to one row for each patch, and use a linear layer."
)
ALIGNMENT = 8  # cuBLAS has fast kernels only for rows of a multiple of this length


def match(writes: Writes, node: Node) -> Match | None:
    """Match a convolution of up to three axes that reads each element once."""
    if name_of(node) not in ("conv1d", "conv2d", "conv3d"):
        return None
    source, weight = get_argument(node, 0, "input"), get_argument(node, 1, "weight")
    window, output = shape_of(weight)[2:], value_of(node)
    if read_per_axis(node, 3, "stride", 1) != window or math.prod(window) == 1:
        return None
    require({*read_per_axis(node, 4, "padding", 0)} <= {0, "valid"}, "it is padded")
    require({*read_per_axis(node, 5, "dilation", 1)} == {1}, "it is dilated")
    require(get_argument(node, 6, "groups", 1) == 1, "it has groups")
    require(len(shape_of(source)) == len(window) + 2, "its input has no batch")
    require(output.is_floating_point(), "it is not of real floats")
    length = math.prod(shape_of(weight)[1:])
    require(isinstance(length, int), "its weight's size is dynamic")
    sides = zip(shape_of(source)[2:], window, strict=True)
    require(all(n % k == 0 for n, k in sides), "its patches may not cover its input")
    tf32 = allows_tf32("mm", output)
    require(allows_tf32("convolution", output) >= tf32, "only a matmul may use TF32")
    is_channels_last = to_expression(value_of(source).stride(1)) == 1

    def compute(*operands: Any) -> Any:
        images, filters, *bias = (each.to(output.dtype) for each in operands)
        rows = _cut_into_patches(images, window, channels_last=is_channels_last)
        filters = (filters.movedim(1, -1) if is_channels_last else filters).flatten(1)
        if padding := -length % ALIGNMENT:
            rows, filters = F.pad(rows, (0, padding)), F.pad(filters, (0, padding))
        result = F.linear(rows, filters).movedim(-1, 1)
        # Inductor adds a convolution's bias in the next kernel. With one read fewer,
        # it would store a residual stream later, and so hold one more activation.
        return result + bias[0].view(-1, *[1] * len(window)) if bias else result

    inputs = [source, weight, *filter(None, [get_argument(node, 2, "bias")])]
    forms = [Form("matmul", CHANGE, compute)]
    return Match(node, [node], inputs, forms, [window, is_channels_last, tf32])


def _cut_into_patches(images: Any, window: Any, *, channels_last: bool) -> Any:
    """Return a row for each patch, whose elements keep their order in memory."""
    for at, side in enumerate(window):
        images = images.unflatten(2 + 2 * at, (-1, side))
    across, within = (range(first, 2 + 2 * len(window), 2) for first in (2, 3))
    row = (*within, 1) if channels_last else (1, *within)
    return images.permute(0, *across, *row).flatten(1 + len(window))

"""Convolves an image that nearest-neighbor upsampling doubled, at its original size.

Each pixel is there four times, so the convolution repeats each product four times. Here
cuBLAS computes each once. Along one axis, with `x` the small image:

    out[y] = (w0 x[j - 1] + w2 x[j]) + w1 x[y // 2], where j = (y + 1) // 2

In two, that gives four products: of the window's corners, of the ends of its middle
column and of its middle row, and of its center. They stay in fp32 until they are added.
Adding up the weights in their place would round those a second time.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Node

from ..conditions import require
from ..kernels.upsampled_convolution import add_products, gather_corners
from ..match import Form, Match
from ..nodes import get_argument, name_of, value_of
from ..operators import can_launch, operator
from ..shapes import read_per_axis, shape_of
from ..writes import Writes, require_reverse_mode

CHANGE = (
    "This convolution reads an image that was upsampled by repeating pixels: "
    "multiply the small image by each tap, and add the products up at the large size."
)
MIN_CHANNELS = 128  # with fewer, storing the products costs more than they save
ALIGNMENT = 8
# For each product, the first of the cell's corners that it reads, and their taps.
PRODUCTS = (
    (0, ((0, 0), (0, 2), (2, 2), (2, 0))),
    (1, ((0, 1), (2, 1))),
    (2, ((1, 2), (1, 0))),
    (2, ((1, 1),)),
)
MIN_BAND_BYTES = 128 << 20  # a smaller band would not fill the GPU
CELL_BLOCK, CHANNEL_BLOCK = 8, 128


def match(writes: Writes, node: Node) -> Match | None:
    """Match a plain 3x3 convolution of `F.interpolate(x, scale_factor=2)`."""
    large = get_argument(node, 0, "input")
    if name_of(node) != "conv2d" or name_of(large) != "interpolate":
        return None
    small, weight = get_argument(large, 0, "input"), get_argument(node, 1, "weight")
    mode = get_argument(large, 3, "mode", "nearest")
    require(mode in ("nearest", "nearest-exact"), "its upsampling mixes pixels")
    scale = get_argument(large, 2, "scale_factor")
    scales = scale if isinstance(scale, (tuple, list)) else [scale]
    doubled = tuple(2 * side for side in shape_of(small)[2:])
    is_doubled = len(doubled) == 2 and shape_of(large)[2:] == doubled
    require(is_doubled and {*scales} <= {None, 2}, "its image is not doubled")
    require(len(large.users) == 1, "the large image is needed anyway")
    outputs, inputs, *window = shape_of(weight)
    require(window == [3, 3], "its window is not 3 by 3")
    require({*read_per_axis(node, 4, "padding", 0)} <= {1, "same"}, "it crops or grows")
    steps = read_per_axis(node, 3, "stride", 1) + read_per_axis(node, 5, "dilation", 1)
    require({*steps} == {1}, "it is strided or dilated")
    require(get_argument(node, 6, "groups", 1) == 1, "it has groups")
    for count in (inputs, outputs):
        is_wide = isinstance(count, int) and count >= MIN_CHANNELS
        require(is_wide and count % ALIGNMENT == 0, "its channels are few or unaligned")
    dtype = value_of(node).dtype
    require(dtype in (torch.bfloat16, torch.float16), "it is not in 16 bits")
    require(_can_widen(dtype), "its matmuls would accumulate in fp16")
    require(not value_of(node).requires_grad, "its kernels have no backward pass")
    require(can_launch(node), "Triton does not run on its device")
    require_reverse_mode(writes, node)

    def compute(*operands: Any) -> Any:
        images, filters, *bias = (each.to(dtype) for each in operands)
        pixels = images.movedim(1, -1).contiguous()
        return convolve_doubled(pixels, filters, next(iter(bias), None)).movedim(-1, 1)

    operands = [small, weight, *filter(None, [get_argument(node, 2, "bias")])]
    return Match(node, [large, node], operands, [Form("products", CHANGE, compute)], [])


def _allocate(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    count, height, width, _ = images.shape
    return images.new_empty((count, 2 * height, 2 * width, weight.shape[0]))


@operator(_allocate)
def convolve_doubled(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve channels-last images, in bands that fit where the large ones were."""
    images, out = images.contiguous(), _allocate(images, weight, bias)
    if not out.numel():
        return out
    (count, height, width, inputs), outputs = images.shape, weight.shape[0]
    rows, row_bytes = count * (height + 1), (width + 1) * (8 * inputs + 16 * outputs)
    bands = triton.cdiv(rows * row_bytes, max(MIN_BAND_BYTES, 3 * images.nbytes))
    band_rows = triton.cdiv(rows, bands)
    cells = (band_rows + 1) * (width + 1)
    corners = images.new_empty((cells, 4 * inputs))
    products = images.new_empty((len(PRODUCTS), cells, outputs), dtype=torch.float32)
    packed = torch.cat([weight[..., y, x] for _, taps in PRODUCTS for y, x in taps], 1)
    factors = packed.t().split([len(taps) * inputs for _, taps in PRODUCTS])
    tiles = triton.cdiv(width + 1, CELL_BLOCK)
    blocks = {"CELL_BLOCK": CELL_BLOCK, "CHANNEL_BLOCK": CHANNEL_BLOCK}
    for start in range(0, rows, band_rows):
        first, end = max(0, start - 1), min(rows, start + band_rows)
        gather_corners[(end - first) * tiles, triton.cdiv(inputs, CHANNEL_BLOCK)](
            images, corners, first, height, width, inputs, **blocks
        )
        used = (end - first) * (width + 1)
        for (at, _), factor, product in zip(PRODUCTS, factors, products, strict=True):
            read = corners[:used].narrow(1, at * inputs, len(factor))
            _multiply_into_fp32(read, factor, product[:used])
        add_products[(end - start) * tiles, triton.cdiv(outputs, CHANNEL_BLOCK)](
            *products,
            out if bias is None else bias.contiguous(),
            *(out, first, start - first, height, width, outputs),
            HAS_BIAS=bias is not None,
            **blocks,
        )
    return out


def _can_widen(dtype: torch.dtype) -> bool:
    """Tell whether torch lets cuBLAS multiply this type into fp32, at this moment."""
    matmul = torch.backends.cuda.matmul
    return dtype != torch.float16 or not matmul.allow_fp16_accumulation


def _multiply_into_fp32(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.is_cuda and _can_widen(left.dtype):
        torch.mm(left, right, torch.float32, out=out)
    else:
        torch.mm(left.float(), right.float(), out=out)

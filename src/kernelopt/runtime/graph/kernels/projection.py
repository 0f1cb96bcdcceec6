"""Linear layers that share an input, in one launch and with no copy of their weights.

All tensors are contiguous. The input is `rows` by `depth`, and a weight is its width by
`depth`. The grid runs over blocks of columns, blocks of rows and split-K's parts.
Bit i of `BIASED` says that layer i has a bias.
"""

import triton
import triton.language as tl


@triton.jit
def _multiply_row(x, gain, eps, weights, has_weight, depth, BLOCK_K):
    """Return a block of a GEMV. With a gain, the row goes through an RMSNorm first."""
    BLOCK_N: tl.constexpr = weights.shape[0]
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    total = tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)
    for start in range(0, depth, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)[None, :]
        mask = has_weight[:, None] & (at < depth)
        block = tl.load(weights[:, None] + at, mask, 0.0, eviction_policy="evict_first")
        row = tl.load(x + at, at < depth, 0.0).to(tl.float32)
        if gain is not None:
            squares += row * row
            row *= tl.load(gain + at, at < depth, 0.0).to(tl.float32)
        # A thread adds up the eight that it loaded, which leaves it few registers.
        products = block.to(tl.float32) * row
        total += tl.sum(products.reshape(BLOCK_N, BLOCK_K // 8, 8), 2)
    tile = tl.sum(total, 1)[None, :]
    if gain is not None:
        tile *= tl.rsqrt(tl.sum(squares, 1) / depth + eps)[:, None]
    return tile


@triton.jit
def _multiply_rows(x, weights, has_weight, rows, depth, BLOCK_M, BLOCK_K):
    """Return a tile of a GEMM. It is built transposed, since wgmma needs 64 rows."""
    at_m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    inputs = x + at_m.to(tl.int64) * depth
    total = tl.zeros([weights.shape[0], BLOCK_M], tl.float32)
    for start in range(tl.program_id(2) * BLOCK_K, depth, tl.num_programs(2) * BLOCK_K):
        at = tl.multiple_of(start, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
        left = tl.load(weights[:, None] + at, has_weight[:, None] & (at < depth), 0.0)
        right = tl.load(inputs + at, (at_m < rows) & (at < depth), 0.0)
        total = tl.dot(left, right.T, total)
    return total.T


@triton.jit
def _activate(x, ACTIVATION):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    elif ACTIVATION == "tanh-gelu":
        # Like torch's, this is exactly 0 far out, so that its product with Inf is NaN.
        tanh = 2 * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)) - 1
        x *= 0.5 * (1 + tanh)
    return x


@triton.jit
def _locate(columns, rows, width, BLOCK_M):
    """Return the offsets of a tile in the output, and the mask of those that exist."""
    at_m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offsets = (tl.program_id(2) * rows + at_m).to(tl.int64) * width + columns[None, :]
    return offsets, (at_m < rows) & (columns < width)[None, :]


@triton.jit
def _pick(layer, first, second, third):
    return tl.where(layer == 0, first, tl.where(layer == 1, second, third))


@triton.jit
def project_shared(
    x, gain, residual, weight_0, weight_1, weight_2, bias_0, bias_1, bias_2,
    out_0, out_1, out_2, width_0, width_1, width_2, rows, depth, eps,
    BIASED: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute up to three layers, whose blocks follow one another in the grid."""
    block, second = tl.program_id(0), tl.cdiv(width_0, BLOCK_N)
    third = second + tl.cdiv(width_1, BLOCK_N)
    layer = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    width = _pick(layer, width_0, width_1, width_2)
    columns = (block - _pick(layer, 0, second, third)) * BLOCK_N + tl.arange(0, BLOCK_N)
    has_weight = columns < width
    offsets, exists = _locate(columns, rows, width, BLOCK_M)
    # These loads come first, so that the loop hides their latency.
    if BIASED:
        has_bias = has_weight & ((BIASED >> layer) % 2 == 1)
        bias = tl.load(_pick(layer, bias_0, bias_1, bias_2) + columns, has_bias, 0.0)
    if residual is not None:
        addend = tl.load(residual + offsets, exists)
    weights = _pick(layer, weight_0, weight_1, weight_2) + columns.to(tl.int64) * depth
    if BLOCK_M == 1:
        tile = _multiply_row(x, gain, eps, weights, has_weight, depth, BLOCK_K)
    else:
        tile = _multiply_rows(x, weights, has_weight, rows, depth, BLOCK_M, BLOCK_K)
    if BIASED:
        tile += bias.to(tl.float32)[None, :]
    # It is rounded where the layer's output was, and so overflows where that did.
    tile = _activate(tile.to(out_0.dtype.element_ty).to(tl.float32), ACTIVATION)
    if residual is not None:
        tile += addend.to(tl.float32)
    tl.store(_pick(layer, out_0, out_1, out_2) + offsets, tile, exists)


@triton.jit
def project_gated(
    x, gain, weight_0, weight_1, bias_0, bias_1, out, width, rows, depth, eps,
    BIASED: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiply one layer's activation by another. Their columns alternate in a tile."""
    lanes = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    layer, columns = lanes % 2, lanes // 2
    has_weight = columns < width
    if BIASED:
        has_bias = has_weight & ((BIASED >> layer) % 2 == 1)
        bias = tl.load(tl.where(layer == 0, bias_0, bias_1) + columns, has_bias, 0.0)
    weights = tl.where(layer == 0, weight_0, weight_1) + columns.to(tl.int64) * depth
    if BLOCK_M == 1:
        tile = _multiply_row(x, gain, eps, weights, has_weight, depth, BLOCK_K)
    else:
        tile = _multiply_rows(x, weights, has_weight, rows, depth, BLOCK_M, BLOCK_K)
    if BIASED:
        tile += bias.to(tl.float32)[None, :]
    tile = tile.to(out.dtype.element_ty).to(tl.float32)
    gate, up = tl.split(tile.reshape(BLOCK_M, BLOCK_N // 2, 2))
    columns = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    offsets, exists = _locate(columns, rows, width, BLOCK_M)
    tl.store(out + offsets, _activate(gate, ACTIVATION) * up, exists)

"""A residual sum and its LayerNorm, in one pass over contiguous rows each way."""

import triton
import triton.language as tl


@triton.jit
def normalize_rows(
    residual,
    branch,
    gain,
    shift,
    total,
    normed,
    moments,
    count,
    width,
    eps,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store the sum, its norm, and each row's mean and reciprocal deviation."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]
    places, is_real = rows * width + columns, (rows < count) & (columns < width)
    values = tl.load(residual + places, is_real, 0.0)
    values += tl.load(branch + places, is_real, 0.0).to(tl.float32)
    tl.store(total + places, values, is_real)
    mean = tl.div_rn(tl.sum(values, 1, keep_dims=True), tl.cast(width, tl.float32))
    values = tl.where(is_real, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    values = values * scale * tl.load(gain + columns, columns < width)
    tl.store(
        normed + places, values + tl.load(shift + columns, columns < width), is_real
    )
    tl.store(moments + 2 * rows, mean, rows < count)
    tl.store(moments + 2 * rows + 1, scale, rows < count)


@triton.jit
def differentiate_rows(
    from_residual,
    from_norm,
    total,
    moments,
    gain,
    to_residual,
    to_branch,
    partials,
    count,
    width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Store the sum's gradient in both types, and this program's part of the others."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]
    gains = tl.load(gain + columns, columns < width, 0.0)
    to_gain = tl.zeros([ROWS, BLOCK], tl.float32)
    to_shift = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(program, tl.cdiv(count, ROWS), programs, num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        places, is_real = rows * width + columns, (rows < count) & (columns < width)
        mean = tl.load(moments + 2 * rows, rows < count, 0.0)
        scale = tl.load(moments + 2 * rows + 1, rows < count, 0.0)
        values = tl.load(total + places, is_real, 0.0)
        upstream = tl.load(from_norm + places, is_real, 0.0).to(tl.float32)
        result = tl.load(from_residual + places, is_real, 0.0)
        values = tl.where(is_real, (values - mean) * scale, 0.0)
        to_gain += upstream * values
        to_shift += upstream
        upstream *= gains
        along = values * tl.sum(upstream * values, 1, keep_dims=True)
        upstream = upstream * width - tl.sum(upstream, 1, keep_dims=True) - along
        result += upstream * (scale / width)
        tl.store(to_residual + places, result, is_real)
        tl.store(to_branch + places, result, is_real)
    partials += program * 2 * width + columns
    tl.store(partials, tl.sum(to_gain, 0, keep_dims=True), columns < width)
    tl.store(partials + width, tl.sum(to_shift, 0, keep_dims=True), columns < width)

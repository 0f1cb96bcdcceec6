"""Launching functions whose sizes follow the row count in the ways that real ones do."""

import triton
import triton.language as tl


@triton.jit
def shift_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)


def shift(x):
    out = x.new_empty(x.shape)
    n = x.numel()
    shift_kernel[(triton.cdiv(n, 256),)](x, out, n, BLOCK=256)
    return out


def shift_by_size(x):
    out = x.new_empty(x.shape)
    if len(x) > 40:
        return x + 1
    block = 256 if len(x) >= 8 else 64
    shift_kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), BLOCK=block)
    return out


def shift_at_once(x):
    out = x.new_empty(x.shape)
    shift_kernel[(1,)](x, out, x.numel(), BLOCK=triton.next_power_of_2(x.numel()))
    return out


@triton.heuristics({"EVEN": lambda args: args["n"] % 96 == 0})
@triton.jit
def even_kernel(x_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + at, 1.0, mask=None if EVEN else at < n)


def fill_(x):
    """Its heuristic drops the mask at counts that a larger block does not divide."""
    n = x.numel()
    even_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n, BLOCK=32)


@triton.jit
def double_kernel(x_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at) * 2)


def double_(x):
    """One program for each row, with no mask. Two rows at once need an even count."""
    double_kernel[(len(x),)](x, BLOCK=x.shape[1])


@triton.jit
def weigh_kernel(x_ptr, row_ptr, col_ptr, out_ptr, n_rows, n_cols, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, 64)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + rows * n_cols + cols, mask=mask)
    x *= tl.load(row_ptr + rows, mask=rows < n_rows)
    x *= tl.load(col_ptr + cols, mask=cols < n_cols)
    tl.store(out_ptr + rows * n_cols + cols, x, mask=mask)


def weigh(x, by_row, by_col, n_rows, n_cols):
    out = x.new_empty(x.shape)
    weigh_kernel[(1,)](x, by_row, by_col, out, n_rows, n_cols, BLOCK=32)
    return out


@triton.jit
def gather_kernel(x_ptr, index_ptr, out_ptr, n_rows, WIDTH: tl.constexpr):
    rows, cols = tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    source = tl.load(index_ptr + rows, mask=rows < n_rows, other=0)
    x = tl.load(x_ptr + source * WIDTH + cols)
    tl.store(out_ptr + rows * WIDTH + cols, x, mask=rows < n_rows)


def gather(x, index):
    out = x.new_empty(x.shape)
    gather_kernel[(1,)](x, index, out, len(index), x.shape[1])
    return out


@triton.jit
def number_kernel(x_ptr, offsets_ptr, out_ptr):
    segment = tl.program_id(0)
    at = tl.load(offsets_ptr + segment) + tl.arange(0, 64)
    mask = at < tl.load(offsets_ptr + segment + 1)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=mask) + segment, mask=mask)


def number(x, offsets):
    out = x.new_empty(x.shape)
    number_kernel[(len(offsets) - 1,)](x, offsets, out)
    return out


@triton.jit
def batched_kernel(x_ptr, out_ptr, stride, n_rows, WIDTH: tl.constexpr):
    rows, cols = tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    at = tl.program_id(0) * stride + rows * WIDTH + cols
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=rows < n_rows) + rows, rows < n_rows)


def add_position(x):
    out = x.new_empty(x.shape)
    batch, length, width = x.shape
    batched_kernel[(batch,)](x, out, x.stride(0), length, width)
    return out

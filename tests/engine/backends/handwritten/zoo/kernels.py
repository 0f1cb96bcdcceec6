"""Kernels and launching functions in the styles that real libraries use."""

import torch
import triton
import triton.language as tl

SEEN = torch.zeros(1)
TYPES = {torch.float32: tl.float32}


@triton.jit
def softmax_kernel(x_ptr, out_ptr, stride, n_cols, OUT: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    x = tl.load(x_ptr + tl.program_id(0) * stride + cols, mask=mask, other=-float("inf"))
    e = tl.exp(x - tl.max(x))
    tl.store(out_ptr + tl.program_id(0) * stride + cols, (e / tl.sum(e)).to(OUT), mask=mask)


def softmax(x):
    x = x.t()  # replayed from the arguments that it was given, not from these
    out = torch.empty_like(x)
    options = {"num_warps": 4}
    # One program for each row.
    softmax_kernel[(len(x),)](
        x,
        out,
        x.stride(0),
        x.shape[1],
        TYPES[x.dtype],
        triton.next_power_of_2(x.shape[1]),  # the whole row
        **options,  # kept
    )
    return out


@triton.jit
def sum_kernel(x_ptr, out_ptr, n_cols, BLOCK: tl.constexpr, num_warps: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + tl.program_id(0) * n_cols + cols, mask=cols < n_cols, other=0.0)
    tl.store(out_ptr + tl.program_id(0), tl.sum(total))


def row_sums(x):
    out = x.new_empty(len(x))
    sum_kernel[(len(x),)](x, out, x.shape[1], BLOCK=64, num_warps=4)
    return out


@triton.heuristics({"HAS_BIAS": lambda args: args["bias_ptr"] is not None})
@triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], ["n"], restore_value=["x_ptr"])
@triton.jit
def scale_kernel(x_ptr, bias_ptr, factor, n, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + places, mask=places < n) * factor
    if HAS_BIAS:
        x += tl.load(bias_ptr)
    tl.store(x_ptr + places, x, mask=places < n)


def scale_(x, factor, bias=None):
    count = len(x)
    scale_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, bias, factor, len(x))


@triton.jit
def square_kernel(x_ptr, out_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0) * n_cols  # of the row
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + cols, mask=cols < n_cols)
    tl.store(out_ptr + start + cols, x * x, mask=cols < n_cols)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        square_kernel[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return grad * out


@triton.jit
def note_kernel(x_ptr, seen_ptr):
    tl.store(seen_ptr, tl.load(x_ptr))


def note(x):
    note_kernel[(1,)](x, SEEN)
    return x + 1

import torch
import triton
import triton.language as tl


@triton.jit
def square_kernel(x_ptr, out_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0) * n_cols  # of the row
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + cols, mask=cols < n_cols)
    tl.store(out_ptr + start + cols, x * x, mask=cols < n_cols)


def square(x):
    out = torch.empty_like(x)
    square_kernel[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out

import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, x * 2, mask=at < n)


def double(x):
    out, n = torch.empty_like(x), x.numel()
    grid = (triton.cdiv(n, 128),)
    double_kernel[grid](x, out, n, BLOCK=128)
    return out

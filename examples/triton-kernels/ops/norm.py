import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, out_ptr, n_cols, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK)  # the whole row, since the mean needs all of it
    mask = cols < n_cols
    x = tl.load(x_ptr + start + cols, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=mask).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / n_cols + eps)
    tl.store(out_ptr + start + cols, x * scale * weight, mask=mask)


def rms_norm(x, weight, eps=1e-6):
    rows, n_cols = x.shape
    out = torch.empty_like(x)
    rms_norm_kernel[(rows,)](x, weight, out, n_cols, eps, BLOCK=triton.next_power_of_2(n_cols))
    return out

import torch
import triton
import triton.language as tl


@triton.jit
def halve_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) / 2)


def halve(x):
    out = torch.empty_like(x)
    halve_kernel[(len(x),)](
        x,
        out,
        BLOCK=x.shape[1],
    )
    return out

"""One model with parts that are not ordinary modules, and an ordinary kernel after them."""

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@triton.jit
def double_kernel(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, 2 * tl.load(x + at))


@torch.library.triton_op("unusual::double", mutates_args=())
def double_op(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(double_kernel)[(x.numel() // 64,)](x, out, 64)
    return out


def double(x):
    out = torch.empty_like(x)
    double_kernel[(x.numel() // 64,)](x, out, 64)
    return out


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy = nn.LazyLinear(32)
        self.basis = torch.randn(32, 32) / 8  # neither a parameter nor a buffer

    def forward(self, x, mask):
        query, key = double_op(self.lazy(double(x))).tanh(), (x @ self.basis).cos()
        return flex_attention(query, key, x, block_mask=mask).sin()


def build():
    x = torch.randn(1, 1, 32, 32)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 32, 32, device=x.device)
    return Net(), (x, mask)

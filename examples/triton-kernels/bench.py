"""Calls each kernel at the sizes of a 7B model, or at toy sizes without a GPU.

kernelopt optimize -- python bench.py
"""

import torch
from ops.norm import rms_norm
from ops.residual import add_
from ops.swiglu import SwiGLU

if torch.cuda.is_available():
    device, tokens, hidden, intermediate = "cuda", 8192, 4096, 11008
else:
    device, tokens, hidden, intermediate = "cpu", 2, 520, 600


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


x = rms_norm(randn(tokens, hidden), randn(hidden))
add_(x, randn(tokens, hidden))
gate, up = (randn(tokens, intermediate).requires_grad_() for _ in range(2))
SwiGLU.apply(gate, up).backward(randn(tokens, intermediate))

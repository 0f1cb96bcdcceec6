"""Calls kernels of flash-linear-attention, in bf16 at the sizes of a Gated DeltaNet layer.

Each is called alone, since a whole layer would autotune dozens of others. Without a GPU, the
sizes are small enough for Triton's interpreter.
"""

import sys

import torch
from fla.modules.conv.triton import ops as convolution
from fla.modules.fused_norm_gate import layer_norm_gated_bwd
from fla.ops.common.chunk_o import chunk_bwd_dv_local, chunk_fwd_o
from fla.ops.gated_delta_rule.wy_fast import recompute_w_u_fwd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, HEADS, HEAD = (4, 4096, 16, 128) if DEVICE == "cuda" else (1, 128, 1, 64)
CHUNK, TAPS = 64, 4


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def heads(width=HEAD):
    return randn(BATCH, LENGTH, HEADS, width)


def unit_heads():
    return torch.nn.functional.normalize(heads(), dim=-1)


def decays():
    """Return the logarithms of the gates, summed within each chunk."""
    steps = -0.1 * torch.rand(BATCH, LENGTH // CHUNK, CHUNK, HEADS, device=DEVICE)
    return steps.cumsum(2).flatten(1, 2)


def output():
    states = randn(BATCH, LENGTH // CHUNK, HEADS, HEAD, HEAD)
    chunk_fwd_o(unit_heads(), unit_heads(), heads(), states, decays(), scale=HEAD**-0.5)


def wy_representation():
    strengths = randn(BATCH, LENGTH, HEADS).sigmoid()
    recompute_w_u_fwd(unit_heads(), heads(), strengths, 0.1 * heads(CHUNK), decays())


def value_gradient():
    chunk_bwd_dv_local(unit_heads(), unit_heads(), heads(), decays(), scale=HEAD**-0.5)


def gated_norm_backward():
    upstream, x, gates = (heads().view(-1, HEAD) for _ in range(3))
    rstd, weight = x.float().square().mean(1).rsqrt(), 1 + 0.1 * randn(HEAD)
    layer_norm_gated_bwd(upstream, x, gates, weight, None, rstd=rstd, is_rms_norm=True)


def convolution_forward():
    x, weight = heads().flatten(2), randn(HEADS * HEAD, TAPS)
    convolution.causal_conv1d_fwd(x, weight, None, None, activation="silu")


def convolution_backward():
    x, upstream = heads().flatten(2), heads().flatten(2)
    convolution.causal_conv1d_bwd(x, upstream, None, randn(HEADS * HEAD, TAPS))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

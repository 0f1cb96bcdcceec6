"""Calls Liger-Kernel's ops, forward and backward, in bf16 at the widths of Llama 3 8B.

Each op gets as many rows as make its input about 256 MB. Name ops to run only those, or
ones that do not run by default.
"""

import sys

import torch
from liger_kernel import ops

DEVICE = "cuda"
HIDDEN, INTERMEDIATE, CONTEXT = 4096, 14336, 8192
HEAD, KEY_HEADS, BLOCKS = 128, 8, 8
CHANNELS, GROUPS, PIXELS = 512, 32, 1024  # of a diffusion model's feature map
ELEMENTS = 1 << 27


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def activations(width):
    return randn(ELEMENTS >> (width - 1).bit_length(), width).requires_grad_()


def weight():
    return (1 + 0.1 * randn(HIDDEN)).requires_grad_()


def backward(output):
    output.backward(torch.randn_like(output))


def gated(function):
    gate = activations(INTERMEDIATE)
    backward(function.apply(gate, gate.detach().flip(0).requires_grad_()))


def geglu():
    gated(ops.LigerGELUMulFunction)


def swiglu():
    gated(ops.LigerSiLUMulFunction)


def softmax():
    backward(ops.LigerSoftmaxFunction.apply(activations(CONTEXT)))


def layer_norm():
    backward(ops.LigerLayerNormFunction.apply(activations(HIDDEN), weight(), weight(), 1e-5))


def rms_norm():
    backward(ops.LigerRMSNormFunction.apply(activations(HIDDEN), weight(), 1e-5))


def add_rms_norm():
    inputs = activations(HIDDEN), activations(HIDDEN)
    outputs = ops.LigerFusedAddRMSNormFunction.apply(*inputs, weight(), 1e-5)
    torch.autograd.backward(outputs, [randn(*each.shape) for each in outputs])


def poly_norm():
    weights, bias = randn(3).requires_grad_(), randn().requires_grad_()
    backward(ops.LigerPolyNormFunction.apply(activations(HIDDEN), weights, bias))


def sparsemax():
    backward(ops.LigerSparsemaxFunction.apply(activations(CONTEXT), -1))


def group_norm():
    """In fp32, since it adds its gradients atomically in the inputs' type."""
    images = activations(CHANNELS * PIXELS).view(-1, CHANNELS, PIXELS)[::2].float()
    gain, shift = (weight()[:CHANNELS].float() for _ in range(2))
    backward(ops.LigerGroupNormFunction.apply(images, gain, shift, CHANNELS, GROUPS, 1e-5))


def llama4_rope():
    queries = activations(HIDDEN).detach().view(-1, CONTEXT, HIDDEN // HEAD, HEAD)
    keys = randn(len(queries), CONTEXT, KEY_HEADS, HEAD)
    angles = 100 * torch.rand(CONTEXT, HEAD // 2, device=DEVICE)
    ops.LigerLlama4RopeFunction.apply(queries, keys, torch.polar(torch.ones_like(angles), angles))


def attention_residual():
    blocks = activations(HIDDEN).view(BLOCKS, -1, HIDDEN)
    ops.LigerAttnResFunction.apply(blocks, 0.02 * randn(HIDDEN), weight(), 1e-5)


OPS = (geglu, swiglu, layer_norm, softmax, rms_norm)
OTHERS = (add_rms_norm, poly_norm, sparsemax, group_norm, llama4_rope, attention_residual)


def main(names):
    for op in (*OPS, *OTHERS) if names else OPS:
        if not names or op.__name__ in names:
            op()


if __name__ == "__main__":
    main(sys.argv[1:])

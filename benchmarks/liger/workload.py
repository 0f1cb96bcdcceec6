"""Calls Liger-Kernel's ops, forward and backward, in bf16 at the widths of Llama 3 8B.

Each op gets as many rows as make its input about 256 MB. Name ops to run only those.
"""

import sys

import torch
from liger_kernel import ops

DEVICE = "cuda"
HIDDEN, INTERMEDIATE, CONTEXT = 4096, 14336, 8192
ELEMENTS = 1 << 27


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def activations(width):
    return randn(ELEMENTS >> (width - 1).bit_length(), width).requires_grad_()


def weight():
    return (1 + 0.1 * randn(HIDDEN)).requires_grad_()


def backward(output):
    output.backward(randn(*output.shape))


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


OPS = (geglu, swiglu, layer_norm, softmax, rms_norm)


def main(names):
    for op in OPS:
        if not names or op.__name__ in names:
            op()


if __name__ == "__main__":
    main(sys.argv[1:])

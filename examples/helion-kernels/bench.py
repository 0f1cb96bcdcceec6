"""Calls the named kernels, or all, at a language model's sizes, or at tiny ones without a GPU."""

import sys

import kernels
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, WIDTH, VOCABULARY = (8192, 4096, 50304) if DEVICE == "cuda" else (32, 64, 100)


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


ARGUMENTS = {
    "matmul": lambda: (normal(TOKENS, WIDTH), normal(WIDTH, WIDTH)),
    "layer_norm": lambda: (normal(4 * TOKENS, WIDTH), normal(WIDTH), normal(WIDTH), 1e-5),
    "log_partition": lambda: (normal(TOKENS, VOCABULARY),),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ARGUMENTS:
        getattr(kernels, name)(*ARGUMENTS[name]())

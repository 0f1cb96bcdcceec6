"""This script compiles another kernel in its first run than in later ones."""

import os
from pathlib import Path

import torch

mark = Path(os.environ["KERNELOPT_RECORDINGS"], "fickle")
is_first = not mark.exists()
mark.touch()


@torch.compile
def activate(x):
    return x.tanh() if is_first else x.sin()


activate(torch.randn(8))

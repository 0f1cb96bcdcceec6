"""What all candidates share."""

import triton
import triton.language as tl
from torch import nn

BLOCK = 1024


class Candidate(nn.Module):
    fault = ""  # the one thing that it does wrong; the twin has none


def blocks(tensor):
    return (triton.cdiv(tensor.numel(), BLOCK),)


@triton.jit
def block_of(count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return at, at < count

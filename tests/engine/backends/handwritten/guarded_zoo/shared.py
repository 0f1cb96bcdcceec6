from typing import NamedTuple

import triton
import triton.language as tl

OFFSET = tl.constexpr(1.0)


class Pair(NamedTuple):
    left: tl.tensor
    right: tl.tensor


@triton.jit
def shift(x):
    return Pair(x + OFFSET, x).left


@triton.jit
def negate(x):
    return -x


def configs():
    return [triton.Config({"BLOCK": 64})]


def blocks(n, size):
    return triton.cdiv(n, size)

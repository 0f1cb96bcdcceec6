import triton
import triton.language as tl


@triton.jit
def square(x):
    return tl.abs(x * x)

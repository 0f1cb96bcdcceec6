# flake8: noqa
"""Stands in for triton_poi_fused_relu_0: rewritten in tiles over 1,024, launched with XBLOCK=64,
num_warps=2.
"""

import triton
import triton.language as tl


@triton.jit
def kernelopt_fused_relu_0(out_ptr0, XBLOCK: tl.constexpr):
    program = tl.program_id(0)
    x0 = program * XBLOCK + tl.arange(0, XBLOCK)
    v0 = tl.full([], 0, tl.int32)
    v1 = tl.load(out_ptr0 + (x0))
    v2 = tl.maximum(v0, v1, tl.PropagateNan.ALL)
    tl.store(out_ptr0 + (x0), v2)

# flake8: noqa
"""Stands in for triton_per_fused_max_pool3d_with_indices_0: the same kernel, launched with
XBLOCK=64, num_warps=1.
"""

import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers


@triton.jit
def kernelopt_fused_max_pool3d_with_indices_0(in_ptr0, out_ptr0, xnumel, r0_numel, XBLOCK : tl.constexpr):
    xnumel = 33554432
    r0_numel = 27
    R0_BLOCK: tl.constexpr = 32
    rnumel = r0_numel
    RBLOCK: tl.constexpr = R0_BLOCK
    xoffset = tl.program_id(0) * XBLOCK
    xindex = xoffset + tl.arange(0, XBLOCK)[:, None]
    xmask = tl.full([XBLOCK], True, tl.int1)[:, None]
    r0_index = tl.arange(0, R0_BLOCK)[None, :]
    r0_offset = 0
    r0_mask = r0_index < r0_numel
    roffset = r0_offset
    rindex = r0_index
    r0_6 = r0_index // 9
    x2 = ((xindex // 4096) % 32)
    r0_5 = ((r0_index // 3) % 3)
    x1 = ((xindex // 64) % 64)
    r0_4 = (r0_index % 3)
    x0 = (xindex % 64)
    x9 = xindex // 4096
    x12 = xindex
    tmp0 = (-1) + r0_6 + 2*x2
    tmp1 = tl.full([1, 1], 0, tl.int64)
    tmp2 = tmp0 >= tmp1
    tmp3 = tl.full([1, 1], 64, tl.int64)
    tmp4 = tmp0 < tmp3
    tmp5 = tmp2 & tmp4
    tmp6 = (-1) + r0_5 + 2*x1
    tmp7 = tmp6 >= tmp1
    tmp8 = tl.full([1, 1], 128, tl.int64)
    tmp9 = tmp6 < tmp8
    tmp10 = tmp7 & tmp9
    tmp11 = (-1) + r0_4 + 2*x0
    tmp12 = tmp11 >= tmp1
    tmp13 = tmp11 < tmp8
    tmp14 = tmp12 & tmp13
    tmp15 = tmp5 & tmp10
    tmp16 = tmp15 & tmp14
    tmp17 = tl.load(in_ptr0 + ((-16513) + r0_4 + 2*x0 + 128*r0_5 + 256*x1 + 16384*r0_6 + 32768*x9), r0_mask & tmp16, other=float("-inf"))
    tmp18 = tl.broadcast_to(tmp17, [XBLOCK, R0_BLOCK])
    tmp20 = tl.where(r0_mask, tmp18, float("-inf"))
    tmp21 = triton_helpers.max2(tmp20, 1)[:, None].to(tl.float32)
    tl.store(out_ptr0 + (x12), tmp21, None)

import torch
import triton
import triton.language as tl


@triton.jit
def swiglu_forward_kernel(gate_ptr, up_ptr, out_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    gate = tl.load(gate_ptr + start + cols, mask=mask).to(tl.float32)
    up = tl.load(up_ptr + start + cols, mask=mask).to(tl.float32)
    tl.store(out_ptr + start + cols, gate * tl.sigmoid(gate) * up, mask=mask)


@triton.jit
def swiglu_backward_kernel(grad_ptr, gate_ptr, up_ptr, n_cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n_cols
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    grad = tl.load(grad_ptr + start + cols, mask=mask).to(tl.float32)
    gate = tl.load(gate_ptr + start + cols, mask=mask).to(tl.float32)
    up = tl.load(up_ptr + start + cols, mask=mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    # The gradients take the place of the inputs, which are not needed again.
    tl.store(gate_ptr + start + cols, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=mask)
    tl.store(up_ptr + start + cols, grad * gate * sigmoid, mask=mask)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        rows, n_cols = gate.shape
        out, block = torch.empty_like(gate), triton.next_power_of_2(n_cols)
        swiglu_forward_kernel[(rows,)](gate, up, out, n_cols, BLOCK=block, num_warps=16)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        rows, n_cols = gate.shape
        block = triton.next_power_of_2(n_cols)
        swiglu_backward_kernel[(rows,)](grad, gate, up, n_cols, BLOCK=block, num_warps=16)
        return gate, up

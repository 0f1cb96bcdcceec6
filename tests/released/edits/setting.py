import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, x * 2, mask=at < n)


def _is_tuned_for(gpu, *arguments):
    """Whether a launch is one that kernelopt verified: the same GPU, dtypes, shapes and sizes."""
    if torch.compiler.is_compiling():
        return False
    for value, verified in arguments:
        if isinstance(value, torch.Tensor):
            value = (value.dtype, *value.shape)
        elif verified is float:
            value = type(value)
        elif isinstance(verified, str):
            value = str(value)
        if value != verified:
            return False
    return gpu == (torch.cuda.get_device_name() if torch.cuda.is_initialized() else None)


def double(x):
    out, n = torch.empty_like(x), x.numel()
    grid = (triton.cdiv(n, 128),)
    tuned = _is_tuned_for(
        None,
        (x, (torch.float32, 1024)),
        (out, (torch.float32, 1024)),
        (n, 1024),
        (grid, (8,)),
    )
    double_kernel[(2,) if tuned else grid](x, out, n, BLOCK=512 if tuned else 128, **({"num_warps": 2} if tuned else {}))
    return out

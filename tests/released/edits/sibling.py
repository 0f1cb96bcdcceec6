import torch
import triton
import triton.language as tl


@triton.jit
def halve_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) / 2)


# Stands in for halve_kernel where its launch says so. Change or remove them together.
@triton.jit
def halve_kernel_bc3f(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) * 0.5)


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


def halve(x):
    out = torch.empty_like(x)
    tuned = _is_tuned_for(
        None,
        (x, (torch.float32, 2, 64)),
        (out, (torch.float32, 2, 64)),
        (x.shape[1], 64),
        ((len(x),), (2,)),
    )
    (halve_kernel_bc3f if tuned else halve_kernel)[(len(x),)](
        x,
        out,
        BLOCK=x.shape[1],
    )
    return out

import torch
import triton
import triton.language as tl


@triton.jit
def square_kernel(x_ptr, out_ptr, n_cols, BLOCK: tl.constexpr, TILES: tl.constexpr = 1):
    start = (tl.program_id(0) // TILES) * n_cols  # of the row
    # With TILES > 1 a program has only part of its row, so it cannot reduce over it.
    cols = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + cols, mask=cols < n_cols)
    tl.store(out_ptr + start + cols, x * x, mask=cols < n_cols)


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


def square(x):
    out = torch.empty_like(x)
    tuned = _is_tuned_for(
        None,
        (x, (torch.float32, 2, 600)),
        (out, (torch.float32, 2, 600)),
        (x.shape[1], 600),
        (triton.next_power_of_2(x.shape[1]), 1024),
        ((len(x),), (2,)),
    )
    square_kernel[(4,) if tuned else (len(x),)](x, out, x.shape[1], BLOCK=512 if tuned else triton.next_power_of_2(x.shape[1]), TILES=2 if tuned else 1, **({"num_warps": 2} if tuned else {}))
    return out

import triton
import triton.language as tl


@triton.autotune(
    configs=[triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})],
    key=["count"],
    restore_value=["x_ptr"],
)
@triton.jit
def add_kernel(x_ptr, update_ptr, count, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = places < count
    total = tl.load(x_ptr + places, mask=mask) + tl.load(update_ptr + places, mask=mask)
    tl.store(x_ptr + places, total, mask=mask)


def add_(x, update):
    count = x.numel()
    add_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, update, count)
    return x

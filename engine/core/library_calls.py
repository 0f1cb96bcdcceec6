"""The shapes of a GEMM, convolution or attention call, and the cost of its arithmetic."""

import math
from typing import Any

from kernelopt.engine.core.plan import Library, View

# 16-bit operations that tensor cores do in the time that the GPU moves one byte. This is about an
# H200's, for when there was no memory left to measure it.
DEFAULT_OPERATIONS_PER_BYTE = 160
TF32_COST = 2
FP16X3_COST = 3
FP32_FLOPS_PER_MS = 1e11  # without tensor cores, about the peak of the fastest GPUs


def is_attention(call: Library) -> bool:
    return "attention" in call.function


def is_weight_gradient(call: Library) -> bool:
    return "convolution_backward" in call.function


def get_name(call: Library) -> str:
    if is_weight_gradient(call):
        return "weight_gradient"
    return "attention" if is_attention(call) else call.function


def is_scaled(call: Library) -> bool:
    return any(call.keywords.get(factor, 1) != 1 for factor in ("alpha", "beta"))


def get_factors(call: Library) -> tuple[View, View]:
    """Return a GEMM's left and right operand. A bias, if there is one, comes before them."""
    return call.operands[-2], call.operands[-1]


def get_broadcast_strides(term: View) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(term.shape, term.stride, strict=True)]


def count_group_channels(call: Library) -> tuple[int, int]:
    """Return the number of input and of output channels in each group of a convolution."""
    groups = call.keywords["groups"]
    return call.operands[0].shape[1] // groups, call.result.shape[1] // groups


def get_geometry(call: Library) -> list[list[int]]:
    """Return a convolution's stride, padding and dilation on each axis. It may give one for all."""
    settings = (list(call.keywords[name]) for name in ("stride", "padding", "dilation"))
    return [given * ((len(call.result.shape) - 2) // len(given)) for given in settings]


def get_reduction_length(call: Library) -> int:
    """Return K, the number of terms in the call's longest sum."""
    if is_attention(call):
        return max(call.operands[1].shape[-2:])
    if is_weight_gradient(call):  # over the pixels of the convolution's output, or else its input
        images, _, *lengths = call.operands[1 if call.keywords["transposed"] else 0].shape
        return images * math.prod(lengths)
    if call.function != "convolution":
        return get_factors(call)[0].shape[-1]
    inputs, _ = count_group_channels(call)
    return inputs * math.prod(call.operands[1].shape[2:])


def count_flops(call: Library) -> int:
    if is_attention(call):
        query, key, value = (view.shape for view in call.operands[:3])
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    is_transposed = call.function == "convolution" and call.keywords["transposed"]
    skipped = math.prod(get_geometry(call)[0]) if is_transposed else 1
    return 2 * math.prod(call.result.shape) * get_reduction_length(call) // skipped


def estimate_cost_in_bytes(call: Library, operations_per_byte: float | None) -> float:
    """Return how many bytes the GPU could move while it does the call's arithmetic."""
    is_narrow = call.result.dtype in ("float16", "bfloat16")
    cost = 1 if is_narrow else TF32_COST if call.allows_tf32 else FP16X3_COST
    return cost * count_flops(call) / (operations_per_byte or DEFAULT_OPERATIONS_PER_BYTE)


def estimate_fp32_ms(call: Library) -> float:
    return count_flops(call) / FP32_FLOPS_PER_MS


def describe(call: Library) -> str:
    shapes = ", ".join(str(list(view.shape)) for view in call.operands)
    precision = " in TF32" if call.allows_tf32 else ""
    return f"{get_name(call)} of {call.result.dtype} {shapes}{precision}"


def get_attention_options(call: Library) -> dict[str, Any]:
    positional = ["dropout_p", "is_causal"]
    if "efficient" in call.function:
        positional = ["attn_bias", "compute_log_sumexp", *positional][len(call.operands) - 3 :]
    return dict(zip(positional, call.arguments, strict=False)) | call.keywords

"""Applies the library-call rules to a region.

To add a rule, write one module in this package, and add its name to `RULES`. The module defines
`apply(region: Region) -> Iterator[Choice]`. Raising `Unsupported` drops all its choices.
"""

import importlib
import logging

from kernelopt.engine.codegen.ir import Unsupported, require
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Region

log = logging.getLogger(__name__)

# By the kind of call, likeliest first. Whatever has no entry of its own is a matmul.
RULES = {
    "convolution": ("depthwise", "tma_matmul", "convolution", "patch_gemm", "native_layout"),
    "weight_gradient": ("weight_gradient",),
    "attention": ("attention",),
    "matmul": ("algebra", "tma_matmul", "matmul"),
}
DTYPES = ("float32", "float16", "bfloat16")
FIRST_WITH_TMA = 90


def find_choices(region: Region, capability: int = 90, *, algebra: bool = True) -> list[Choice]:
    """Return the plans for the region's call, likeliest first, each within shared memory."""
    call, kernels = region.library, " + ".join(region.kernels)
    if not call or call.result.dtype not in DTYPES:
        log.debug("no library rule was tried on %s: they need one of %s", kernels, DTYPES)
        return []
    found: list[Choice] = []
    for rule in RULES.get(library_calls.get_name(call), RULES["matmul"]):
        try:
            require(algebra or rule != "algebra", "the `algebra` setting is off")
            require(capability >= FIRST_WITH_TMA or rule != "tma_matmul", "the GPU has no TMA")
            choices = list(importlib.import_module(f"{__package__}.{rule}").apply(region))
        except Unsupported as reason:
            log.debug("rule %s skipped %s: %s", rule, kernels, reason)
        else:
            log.debug("rule %s gave %s %d choices", rule, kernels, len(choices))
            found += choices
    return [choice.shrink_to_fit(capability) for choice in found]

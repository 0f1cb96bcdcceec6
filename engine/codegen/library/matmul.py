"""Chooses the methods and configs to try for `mm`, `addmm`, `bmm` and `baddbmm`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import cdiv, extent
from kernelopt.engine.codegen.library.call_site import CallSite, read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.matmul_launches import (
    MAX_STRIP_K,
    MAX_WARPS,
    Config,
    Matmul,
    Method,
)
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Region

MIN_FP16X3_K = 32  # a shorter chain of fp32 sums is more accurate than fp16x3
FEW_READS = 1024  # with more columns than this, splitting an operand beforehand pays for itself
MAX_FP16X3_ACCUMULATORS = 64  # for each thread, which holds three sets of them
MIN_STRIPS = 1024  # so that the last ones leave no SM idle for long
MAX_STRIP_PADDING = 1.1

CONFIGS: dict[Method, tuple[Config, ...]] = {
    "fp16x3": (
        Config(128, 128, 64, 8, 3),
        Config(128, 128, 64, 8, 3, use_tma=True),
        Config(128, 128, 32, 8, 5, use_tma=True),
        Config(128, 64, 64, 8, 4),
        Config(64, 128, 32, 4, 4),
        Config(64, 128, 32, 4, 4, use_tma=True),
        Config(64, 64, 64, 4, 3),
    ),
    "fp16x3-on-load": (
        Config(128, 128, 64, 8, 3),
        Config(64, 128, 64, 4, 2),
        Config(128, 128, 64, 8, 3, use_tma=True),
        Config(64, 128, 64, 4, 2, use_tma=True),
        Config(64, 128, 32, 4, 3),
        Config(64, 64, 64, 4, 3),
    ),
    "gemm": (
        Config(128, 128, 32, 8, 4),
        Config(128, 128, 64, 8, 3),
        Config(128, 256, 64, 8, 3),
        Config(64, 128, 32, 4, 4),
        Config(64, 64, 16, 4, 3),
    ),
}
STRIP_CONFIGS = (
    Config(128, 64, 32, 8, 3, use_tma=True, strip=16),
    Config(64, 64, 32, 4, 2, use_tma=True, strip=16),
)
CONFIGS_IN_16_BITS = (
    Config(128, 128, 64, 8, 3),
    Config(128, 128, 64, 4, 3),
    Config(128, 256, 64, 8, 3),
    Config(64, 128, 64, 4, 3),
)
MAX_SLOWDOWN_IN_16_BITS = 1.3  # the first of those is near the best


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    *_, rows, columns = site.epilogue.axes
    require(site.uses_whole_result and not site.epilogue.pools, "its epilogue crops or pools")
    require(not library_calls.is_scaled(site.call), "it is scaled")
    require(min(rows.extent, columns.extent) >= 2, "one of its operands is a vector")
    for method in _list_methods(site):
        if site.call.result.dtype == "float32":
            yield from (
                _make_choice(site, method, config) for config in _list_configs(site, method)
            )
        else:
            choices = (_make_choice(site, method, config) for config in CONFIGS_IN_16_BITS)
            yield from (replace(each, max_slowdown=MAX_SLOWDOWN_IN_16_BITS) for each in choices)


def _make_choice(site: CallSite, method: Method, config: Config) -> Choice:
    builder = PlanBuilder(site.region)
    matmul = Matmul(builder, site.call, site.epilogue, method, config)
    matmul.write()
    fitted = matmul.config
    return Choice(
        replace(builder.build(), scheme=None if method == "gemm" else "split-fp16"),
        method,
        site.parameters,
        {**asdict(fitted), "split_k": matmul.splits.extent},
        lambda: (_make_choice(site, method, near) for near in list_neighbors(method, fitted)),
        lambda other: _make_choice(other, method, config),
        lambda: _make_choice(site, method, fitted.shrink()),
        matmul.shared_bytes,
        configure=lambda stored: _make_choice(site, method, Config.read(stored)),
    )


def list_neighbors(method: Method, config: Config) -> list[Config]:
    near = [each for each in config.list_neighbors() if each.num_warps <= MAX_WARPS]
    return [c for c in near if method == "gemm" or c.accumulators <= MAX_FP16X3_ACCUMULATORS]


def _list_configs(site: CallSite, method: Method) -> Sequence[Config]:
    *others, columns = site.epilogue.axes
    first = STRIP_CONFIGS[0]
    width = first.block_n * first.strip
    across = cdiv(columns.extent, width)
    is_short = library_calls.get_reduction_length(site.call) <= MAX_STRIP_K
    is_large = across * extent(others) >= MIN_STRIPS * first.block_m
    is_full = across * width <= MAX_STRIP_PADDING * columns.extent
    has_strips = method == "fp16x3" and is_short and is_large and is_full
    return STRIP_CONFIGS if has_strips else CONFIGS[method]


def _list_methods(site: CallSite) -> list[Method]:
    library = site.call
    if library.result.dtype != "float32" or library.allows_tf32:
        require(site.region.baseline.steps, "it is on tensor cores already, with nothing to fuse")
        return ["gemm"]
    if library_calls.get_reduction_length(library) < MIN_FP16X3_K:
        return ["gemm"]
    # Splitting only the smaller operand also takes far less scratch.
    if min(library.result.shape[-2:]) > FEW_READS:
        return ["fp16x3", "fp16x3-on-load"]
    return ["fp16x3-on-load", "fp16x3"]

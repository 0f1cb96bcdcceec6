"""The weight gradient of a convolution with few input channels, as a split-K implicit GEMM.

Its result is tiny and its sum runs over every pixel of the batch. cuDNN's tiles are then mostly
padding, or too few. Here a program holds much of the result, so the gradient is read about once.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from kernelopt.engine.codegen.emit.builder import WARP_SIZE, PlanBuilder
from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import cdiv
from kernelopt.engine.codegen.ir.tiling import VECTOR
from kernelopt.engine.codegen.library.call_site import fold_prologue
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.template_calls import launch_template
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, Region, itemsize

MAX_INPUTS = 48  # from 64 channels on, cuDNN is near the roofline
MAX_WEIGHTS = 2**17
MERGED_TILE, MIN_MERGED_BLOCK = 4096, 8
MIN_BLOCK, MAX_TILES, MAX_ACCUMULATORS = 16, 5, 160
MIN_PATCHES = 4  # in a split


@dataclass(frozen=True)
class PatchConfig:
    """A program sums `tiles` tiles of the result, over patches of `block_k` pixels."""

    block_m: int
    block_n: int
    block_k: int
    tiles: int
    programs: int
    num_warps: int
    num_stages: int

    @property
    def accumulators(self) -> int:
        return self.tiles * self.block_m * self.block_n // (WARP_SIZE * self.num_warps)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.num_stages * self.block_k * (self.tiles * self.block_m + self.block_n)

    def list_neighbors(self) -> list["PatchConfig"]:
        near = [
            *(replace(self, block_k=k) for k in (self.block_k // 2, self.block_k * 2)),
            *(replace(self, programs=n) for n in (self.programs // 2, self.programs * 2)),
            *(replace(self, num_warps=n) for n in (self.num_warps // 2, self.num_warps * 2)),
            *(replace(self, num_stages=self.num_stages + step) for step in (-1, 1)),
        ]
        return [each for each in near if each._is_sensible()]

    def _is_sensible(self) -> bool:
        is_launchable = self.block_k >= MIN_BLOCK and self.num_warps > 1 and self.num_stages > 0
        return is_launchable and self.accumulators <= MAX_ACCUMULATORS


def apply(region: Region) -> Iterator[Choice]:
    call = fold_prologue(region)
    gradient, source, _ = call.operands
    require(itemsize(call.result.dtype) == 2, "it is not in 16 bits")
    is_plain = call.keywords["groups"] == 1 and not call.keywords["transposed"]
    require(is_plain and len(source.shape) == 4, "it is grouped, transposed or not 2-D")
    is_small = source.shape[1] <= MAX_INPUTS and math.prod(call.result.shape) <= MAX_WEIGHTS
    require(is_small, "it has many channels")
    for view in (gradient, source):
        span = sum(size * step for size, step in zip(view.shape[1:], view.stride[1:], strict=True))
        require(2 * span <= MAX_INT32_OFFSET, "its images are too large")
    yield from (make_choice(region, call, config) for config in _list_configs(call))


def _list_configs(call: Library) -> Iterator[PatchConfig]:
    """Yield the configs that did best on an H200, whose 132 SMs divide their programs."""
    m, n = math.prod(call.result.shape[1:]), call.result.shape[0]
    block_m, block_n = (choose_block(size, MIN_BLOCK, 64) for size in (m, n))
    if call.operands[1].shape[1] % VECTOR == 0:
        yield PatchConfig(block_m, block_n, 32, min(cdiv(m, block_m), MAX_TILES), 264, 4, 4)
        yield PatchConfig(block_m, block_n, 64, 1, 528, 4, 3)
    else:  # single elements cannot be pipelined, so many small programs hide their latency
        yield PatchConfig(block_m, block_n, 64, 1, 1056, 4, 1)


def _choose_patch(pixels: int, height: int, width: int) -> tuple[int, int]:
    """Return the widest patch of that many pixels, of those that overhang the image least."""
    patches = ((1 << power, pixels >> power) for power in range(pixels.bit_length()))
    return min(patches, key=lambda patch: cdiv(height, patch[0]) * cdiv(width, patch[1]))


def make_choice(region: Region, call: Library, config: PatchConfig) -> Choice:
    (gradient, source, _), result = call.operands, call.result
    (images, n, height, width), m = gradient.shape, math.prod(result.shape[1:])
    patch = _choose_patch(config.block_k, height, width)
    patches = images * cdiv(height, patch[0]) * cdiv(width, patch[1])
    grid = cdiv(m, config.tiles * config.block_m), cdiv(n, config.block_n)
    splits = max(1, min(config.programs // math.prod(grid), patches // MIN_PATCHES))
    down, across = zip(result.shape[2:], *library_calls.get_geometry(call), strict=True)

    builder = PlanBuilder(region)
    partials = builder.add_scratch("float32", splits * m * n)
    buffers = {"gradient": gradient.buffer, "source": source.buffer, "partials": partials}
    sizes = {"GRADIENT": gradient.shape, "GRADIENT_STRIDES": gradient.stride}
    sizes |= {"SOURCE": source.shape, "SOURCE_STRIDES": source.stride}
    sizes |= {"DOWN": down, "ACROSS": across, "PATCH": patch}
    blocks = {"TILES": config.tiles, "BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
    options = config.num_warps, config.num_stages
    launch_template(builder, "sum_patches", buffers, sizes, blocks, (*grid, splits), *options)
    buffers = {"partials": partials, "result": result.buffer}
    layout = {"SHAPE": result.shape, "STRIDES": result.stride, "SPLITS": splits}
    across_splits = 1 << (splits - 1).bit_length()
    block = max(MIN_MERGED_BLOCK, MERGED_TILE // across_splits)
    blocks, programs = {"SPLIT_BLOCK": across_splits, "BLOCK": block}, [cdiv(m * n, block)]
    launch_template(builder, "merge_patches", buffers, layout, blocks, programs, warps=8)

    def make(other: PatchConfig) -> Choice:
        return make_choice(region, call, other)

    return Choice(
        builder.build(),
        "split-k-weight-gradient",
        {"call": library_calls.get_name(call)},
        asdict(config),
        lambda: map(make, config.list_neighbors()),
        shared_bytes=config.shared_bytes,
        configure=lambda stored: make(PatchConfig(**stored)),
    )

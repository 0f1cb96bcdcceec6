"""A 16-bit GEMM that moves its tiles by TMA, for matmuls and pointwise convolutions.

It exists for its epilogue, which it runs on one slice of a tile's columns at a time. With the
"tiled" schedule, two programs share an SM, and one sums while the other stores. With the
"persistent" one they stay there, and each loads its next tile's operands during an epilogue.

An epilogue that reads a whole matrix, such as a gate, would wait for each slice of it. So with the
"deferred" schedule, a program keeps each finished tile in 16 bits, as the library would store it,
and works off its slices during the next tile's sum, whose pipeline loads them ahead. (Triton 3.6
cannot specialize warps on descriptors from the host.)
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import cdiv, extent
from kernelopt.engine.codegen.ir.values import Value
from kernelopt.engine.codegen.library.batch import Count, count_blocks, count_points
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.dense_gemm import DenseGemm, Factor, read_dense_gemm
from kernelopt.engine.codegen.library.template_calls import write_call
from kernelopt.engine.codegen.library.tile import TileKernel
from kernelopt.engine.codegen.library.tile_config import TileConfig, choose_block
from kernelopt.engine.codegen.tidy import Caption
from kernelopt.engine.core.plan import MULTIPROCESSORS, Region

Schedule = Literal["tiled", "persistent", "deferred"]

RULE = "tma-gemm"
HOPPER = 90  # other tensor cores do not sum into registers asynchronously
MIN_TILES = 48  # of 128 x 128. With fewer, split-K or smaller tiles fill the GPU better
MANY_TILES = 512  # so that each program of a persistent kernel has several
SHORT_K = 256  # up to here a GEMM is memory-bound, and its tiles need no long pipeline
MAX_PADDING = 1.1
MAX_SLOWDOWN = 1.2  # the first config is nearly the best, so no other makes up for more
MAX_SHARED_BYTES = 225 * 1024  # of an H100, without the barriers
PROGRAMS_PER_SM = {"persistent": 2, "deferred": 1}

ZEROS = "tl.zeros([ROW_BLOCK, TILE_WIDTH], tl.float32)"
CAPTIONS = {
    "tiled": Caption("matmul", "Computes a matmul by TMA, one tile in each program."),
    "persistent": Caption("matmul", "Computes a matmul by TMA, many tiles in each program."),
    "deferred": Caption(
        "matmul", "Computes a matmul by TMA, and stores each tile during the next."
    ),
}


@dataclass(frozen=True)
class Config(TileConfig):
    slices: int = 1
    schedule: Schedule = "tiled"


def apply(region: Region) -> Iterator[Choice]:
    require(region.baseline.steps, "it is on tensor cores already, with nothing to fuse")
    gemm = read_dense_gemm(read_call_site(region))
    tiles = cdiv(extent(gemm.rows), 128) * cdiv(gemm.columns.extent, 128)
    require(tiles >= MIN_TILES, "it has too few tiles")
    fitted = dict.fromkeys(_fit(gemm, config) for config in _list_configs(gemm, tiles))
    return (_make_choice(gemm, config) for config in fitted)


def _list_configs(gemm: DenseGemm, tiles: int) -> Iterator[Config]:
    """Yield a few configs for each schedule, likeliest first."""
    columns = gemm.columns.extent
    is_wide = 256 * cdiv(columns, 256) <= MAX_PADDING * columns
    is_large = tiles >= MANY_TILES and gemm.k > 2 * SHORT_K and is_wide
    if is_large and gemm.tiled_loads and _can_defer(gemm):
        # Thinner slices may leave room for the fourth stage.
        yield from (Config(128, 256, 64, 8, 4, slices, "deferred") for slices in (8, 16))
    block_k = 64 if -gemm.k % 64 < 32 else 32
    if gemm.k <= SHORT_K:
        stages = 2 if block_k == 64 else 3
        yield from (Config(128, width, block_k, 4, stages, width // 64) for width in (64, 128))
    else:
        for warps in (4, 8) if tiles >= MANY_TILES else (8, 4):
            yield Config(128, 128, 64, warps, 3, 2)
    if tiles >= MANY_TILES:
        stages = 3 if block_k == 64 else 5
        yield from (Config(128, 128, block_k, warps, stages, 4, "persistent") for warps in (4, 8))


def _can_defer(gemm: DenseGemm) -> bool:
    """Return whether a tile is the library's whole result, so that it may be rounded as that is."""
    return bool(gemm.bias or not gemm.term)


def _fit(gemm: DenseGemm, config: Config) -> Config:
    """Return the nearest config that is right for this GEMM, and fits an H100's shared memory."""
    config = replace(
        config,
        block_m=choose_block(extent(gemm.rows), 16, config.block_m),
        block_n=choose_block(gemm.columns.extent, 16, config.block_n),
        block_k=choose_block(gemm.k, 16, config.block_k),
    )
    slices, steps = min(config.slices, config.block_n // 16), cdiv(gemm.k, config.block_k)
    is_deferred = config.schedule == "deferred"
    if config.schedule == "tiled" or (is_deferred and (steps < 2 or not _can_defer(gemm))):
        return replace(config, slices=slices, schedule="tiled")
    if is_deferred:  # each step stores one slice, but for the last, which rounds the new tile
        slices = min(slices, 1 << (steps - 1).bit_length() - 1)
    config = replace(config, slices=slices)
    room = MAX_SHARED_BYTES / PROGRAMS_PER_SM[config.schedule]
    while config.num_stages > 2 and _estimate_shared_bytes(gemm, config) > room:
        config = replace(config, num_stages=config.num_stages - 1)
    return config


def _estimate_shared_bytes(gemm: DenseGemm, config: Config) -> int:
    """Add up the operands' stages, and the slices that pass through on their way in or out."""
    operands = config.num_stages * (config.block_m + config.block_n) * config.block_k * 2
    area = config.block_m * config.block_n // config.slices
    loaded = area * gemm.count_bytes([load.pointer for load in gemm.tiled_loads])
    stored = area * gemm.count_bytes([store.pointer for store in gemm.stage.stores])
    if config.schedule == "deferred":
        return operands + config.num_stages * loaded + stored
    if config.schedule == "persistent":
        return operands + loaded + stored
    return max(operands, loaded + stored)


def _shrink(config: Config) -> Config:
    """Return a config that needs less shared memory, and no asynchronous tensor cores."""
    if config.schedule != "tiled":
        return Config(128, 128, config.block_k, 4, 3, 2)
    return config.shrink()


def _make_choice(gemm: DenseGemm, config: Config) -> Choice:
    builder, config = PlanBuilder(gemm.site.region), _fit(gemm, config)
    TmaMatmul(builder, gemm, config).write()
    tiles = asdict(config)
    method = {"schedule": tiles.pop("schedule")}
    return Choice(
        builder.build(),
        RULE,
        gemm.site.parameters | method,
        tiles,
        move_to=lambda other: _make_choice(read_dense_gemm(other), config),
        shrink=lambda: _make_choice(gemm, _shrink(config)),
        shared_bytes=_estimate_shared_bytes(gemm, config),
        configure=lambda stored: _make_choice(gemm, Config.read(method | stored)),
        only_on=None if config.schedule == "tiled" else HOPPER,
        supersedes="gemm",
        max_slowdown=MAX_SLOWDOWN,
    )


class TmaMatmul:
    """This writes the one launch of a GEMM. `COLUMN_BLOCK` is the width of a slice."""

    def __init__(self, builder: PlanBuilder, gemm: DenseGemm, config: Config) -> None:
        self._gemm, self._config, self._tile = gemm, config, TileKernel(builder)
        self._rows, tile = count_points(*gemm.rows), self._tile
        self._pass_factor("left", gemm.left, self._rows, config.block_m)
        self._pass_factor("right", gemm.right, gemm.columns.extent, config.block_n)
        shape = self._rows, gemm.columns.extent
        block = config.block_m, config.block_n // config.slices
        self._inputs = {
            load: tile.name_descriptor(f"in_tiles{at}", load.pointer, shape, block)
            for at, load in enumerate(gemm.tiled_loads)
        }
        self._outputs = {
            pointer: tile.name_descriptor(f"out_tiles{at}", pointer, shape, block)
            for at, pointer in enumerate(gemm.tiled_stores)
        }
        self._height = tile.name_size("ROWS", self._rows)
        tile.name_size("COLUMNS", gemm.columns.extent)

    def _pass_factor(self, name: str, factor: Factor, rows: Count, block: int) -> None:
        k, block_k = self._gemm.k, self._config.block_k
        if factor.is_transposed:
            assert isinstance(rows, int)
            self._tile.name_descriptor(name, factor.buffer, (k, rows), (block_k, block))
        else:
            self._tile.name_descriptor(name, factor.buffer, (rows, k), (block, block_k))

    def write(self) -> None:
        gemm, config, tile = self._gemm, self._config, self._tile
        tile.write(
            f"row_tiles = tl.cdiv({self._height}, ROW_BLOCK)",
            "column_tiles = tl.cdiv(COLUMNS, TILE_WIDTH)",
        )
        constants = {
            "ROW_BLOCK": config.block_m,
            "COLUMN_BLOCK": config.block_n // config.slices,
            "DEPTH_BLOCK": config.block_k,
            "TILE_WIDTH": config.block_n,
            "SLICES": config.slices,
            "STEPS": cdiv(gemm.k, config.block_k),
        }
        programs: object
        if config.schedule == "deferred":
            self._write_deferred()
            constants["STAGES"] = config.num_stages
            programs = MULTIPROCESSORS
        elif config.schedule == "persistent":
            self._write_persistent()
            programs = f"{PROGRAMS_PER_SM[config.schedule]} * {MULTIPROCESSORS}"
        else:
            self._write_tiled()
            across = cdiv(gemm.columns.extent, config.block_n)
            programs = count_blocks(self._rows, config.block_m) * across
        caption = CAPTIONS[config.schedule]
        tile.launch(caption, constants, programs, config.num_warps, config.num_stages)

    def _write_tiled(self) -> None:
        self._tile.write(f"row_tile, column = {_place('tl.program_id(0)')}")
        self._start_sum("column")
        self._complete_tile()

    def _write_persistent(self) -> None:
        """Write a loop over tiles, which Triton joins with the one over K."""
        tile, numbers = self._tile, "tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0)"
        with tile.nest(f"for number in tl.range({numbers}, flatten=True)"):
            tile.write(f"row_tile, column = {_place('number')}", f"total = {ZEROS}")
            self._complete_tile(self._load_bias("column_tile", "COLUMN_BLOCK"))

    def _complete_tile(self, bias: str | None = None) -> None:
        """Sum a tile over K, and run the epilogue on each slice, plus that slice's `bias`."""
        tile, product = self._tile, "pick_slice(total, at, SLICES)"
        with tile.nest("for step in range(STEPS)"):
            self._add_product("row_tile")
        with tile.nest("for at in tl.static_range(SLICES)"):
            tile.write("column_tile = column * SLICES + at")
            self._finish(f"{product} + {bias}" if bias else product, self._load_inputs("row_tile"))

    def _write_deferred(self) -> None:
        """Write one loop over all steps of all tiles, so that loads run ahead across tiles.

        Only `total` and `held` pass from step to step. Every place is computed from `count`,
        since Triton's pipeliner takes a scalar that a step copies from the wrong iteration.
        """
        tile = self._tile
        tile.write(
            "programs = tl.num_programs(0)",
            "turns = tl.cdiv(row_tiles * column_tiles - tl.program_id(0), programs)",
            "held = tl.zeros([ROW_BLOCK, TILE_WIDTH >> 1], tl.uint32)",
        )
        self._start_sum(f"{_place('tl.program_id(0)')}[1]")
        with tile.nest("for count in tl.range(turns * STEPS, num_stages=STAGES)"):
            tile.write(
                "step = count % STEPS",
                "number = tl.program_id(0) + count // STEPS * programs",
                f"row, column = {_place('number')}",
            )
            self._add_product("row")
            tile.write(
                f"row_tile, held_column = {_place('tl.maximum(number - programs, 0)')}",
                "column_tile = held_column * SLICES + step",
                "is_due = (step < SLICES) & (count >= STEPS)",
            )
            # Triton loads ahead only outside branches. Past the end, a load moves nothing.
            loaded = self._load_inputs("tl.where(is_due, row_tile, row_tiles)")
            with tile.nest("if step == STEPS - 1"):
                tile.write("held = pack_pairs(total, left.dtype)")
                self._start_sum(f"{_place('number + programs')}[1]")
            with tile.nest("elif is_due"):
                self._finish("unpack_slice(held, step, SLICES, left.dtype)", loaded)
        tile.write("last = tl.program_id(0) + (turns - 1) * programs")
        with tile.nest("if turns > 0"):
            tile.write(f"row_tile, held_column = {_place('last')}")
            with tile.nest("for at in tl.range(SLICES, num_stages=STAGES)"):
                tile.write("column_tile = held_column * SLICES + at")
                loaded = self._load_inputs("row_tile")
                self._finish("unpack_slice(held, at, SLICES, left.dtype)", loaded)

    def _start_sum(self, column: str) -> None:
        self._tile.write(f"total = {self._load_bias(column, 'TILE_WIDTH') or ZEROS}")

    def _load_bias(self, column: str, width: str) -> str | None:
        if not self._gemm.bias:
            return None
        pointer = self._tile.name_pointer(self._gemm.bias, "bias")
        return f"load_bias({pointer}, {column} * {width}, COLUMNS, ROW_BLOCK, {width})"

    def _add_product(self, row: str) -> None:
        place = [f"{row} * ROW_BLOCK", "column * TILE_WIDTH", "step * DEPTH_BLOCK"]
        layout = {"TRANSPOSED": (self._gemm.left.is_transposed, self._gemm.right.is_transposed)}
        call = write_call("add_product", ["total", "left", "right", *place], layout)
        self._tile.write(f"total = {call}")

    def _load_inputs(self, row: str) -> dict[Value, str]:
        place = f"[{row} * ROW_BLOCK, column_tile * COLUMN_BLOCK]"
        return {
            load: self._tile.assign(f"{descriptor}.load({place})")
            for load, descriptor in self._inputs.items()
        }

    def _finish(self, product: str, loaded: dict[Value, str]) -> None:
        gemm = self._gemm
        self._tile.write(f"product = {product}")
        sides = {"row": gemm.rows, "column": [gemm.columns]}
        self._tile.finish(gemm.stage, sides, loaded, self._outputs)


def _place(number: str) -> str:
    return f"place_tile({number}, row_tiles, column_tiles)"

"""`mm`, `addmm`, `bmm` and `baddbmm`, in any layout, with their epilogues."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flattened
from kernelopt.engine.codegen.ir.values import TRUE, Load, Stage, Store, Unsupported, Value
from kernelopt.engine.codegen.library.assembly import Assembly, Offer, block_for, call, cdiv
from kernelopt.engine.codegen.library.call_site import Epilogue, Surroundings, dense
from kernelopt.engine.codegen.library.tile import Lanes, Tile, computed, with_result
from kernelopt.engine.codegen.library.tile_config import ENOUGH_PROGRAMS, Blocks
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Argument, Library, View, itemsize

Method = Literal["halves", "halves of one", "plain"]

SHORTEST_SPLIT_SUM = 32  # a shorter chain of fp32 sums is more accurate than the halves are
LONGEST_COARSE_SUM = 256  # up to here the baseline's error is too small to hide a block's bias
LONGEST_PART = 2**21  # so that offsets within a tile fit in 32 bits
PART_MULTIPLE = 64
SHORTEST_PART = 1024
MOST_PARTS = 64
FEW_READS = 1024  # with more columns than this, splitting a factor beforehand pays for itself
REDOING_PROGRAMS = 512  # one for each tile would take long just to find nothing to do
MOST_HALVED_SUMS = 64  # for each thread, which holds three sets of them
MOST_WARPS = 8  # more leave each thread too few registers
REDONE_PER_WARP = 1024  # elements of a tile. With more, the loop over tiles spills


@dataclass(frozen=True)
class Config(Blocks):
    by_descriptor: bool = False

    def _moves(self) -> Iterator[dict[str, Any]]:
        yield from super()._moves()
        yield {"by_descriptor": not self.by_descriptor}


CONFIGS: dict[Method, tuple[Config, ...]] = {
    "halves": (
        Config(128, 128, 64, 8, 3),
        Config(128, 128, 64, 8, 3, by_descriptor=True),
        Config(128, 128, 32, 8, 5, by_descriptor=True),
        Config(128, 64, 64, 8, 4),
        Config(64, 128, 32, 4, 4),
        Config(64, 128, 32, 4, 4, by_descriptor=True),
        Config(64, 64, 64, 4, 3),
    ),
    "halves of one": (
        Config(128, 128, 64, 8, 3),
        Config(64, 128, 64, 4, 2),
        Config(64, 128, 32, 4, 3),
        Config(64, 64, 64, 4, 3),
    ),
    "plain": (
        Config(128, 128, 32, 8, 4),
        Config(128, 128, 64, 8, 3),
        Config(128, 256, 64, 8, 3),
        Config(64, 128, 32, 4, 4),
        Config(64, 64, 16, 4, 3),
    ),
}
DESCRIPTIONS: dict[Method, str] = {
    "halves": "on tensor cores as three products of fp16 halves",
    "halves of one": "on tensor cores as three products of fp16 halves, splitting as it reads",
    "plain": "in Triton",
}


@dataclass(frozen=True)
class Factor:
    """Rows that are summed along, whichever side of the product they come from."""

    buffer: str
    axis: Axis  # of the result
    batch_strides: tuple[int, ...]
    row_stride: int
    depth_stride: int

    @staticmethod
    def of(view: View, axis: Axis, *, is_left: bool) -> "Factor":
        *batch, outer, inner = view.stride
        strides = (outer, inner) if is_left else (inner, outer)
        return Factor(view.buffer, axis, tuple(batch), *strides)


def offers(around: Surroundings) -> Iterator[Offer]:
    library, epilogue = around.call, around.epilogue
    *_, rows, columns = epilogue.axes
    is_plain = (
        around.uses_whole_result and not epilogue.pools and not library_calls.is_scaled(library)
    )
    if not is_plain or min(rows.extent, columns.extent) < 2:
        raise Unsupported("it is no plain product of two matrices")
    for method in _methods(around):
        yield from (_offer(around, method, config) for config in CONFIGS[method])


def _offer(around: Surroundings, method: Method, config: Config) -> Offer:
    assembly = Assembly(around.region)
    matmul = Matmul(assembly, around.call, around.epilogue, method, config)
    settings = matmul.write()
    about = f"{around.call.function} {DESCRIPTIONS[method]}{around.described}"
    return Offer(
        f"{about}, launched with {settings}",
        assembly.plan(None if method == "plain" else "split-fp16"),
        lambda: (_offer(around, method, near) for near in neighbours(method, matmul.config)),
        lambda other: _offer(other, method, config),
        shared_bytes=matmul.shared_bytes,
        smaller=lambda: _offer(around, method, matmul.config.shrink()),
    )


def neighbours(method: Method, config: Config) -> list[Config]:
    near = [each for each in config.neighbours() if each.warps <= MOST_WARPS]
    return [c for c in near if method == "plain" or c.sums_per_thread <= MOST_HALVED_SUMS]


def _methods(around: Surroundings) -> list[Method]:
    library = around.call
    if library.result.dtype != "float32" or library.allows_tf32:
        return ["plain"] if around.region.baseline.steps else []  # it can gain only by fusing
    if library_calls.get_reduction_length(library) < SHORTEST_SPLIT_SUM:
        return ["plain"]
    # Splitting only the smaller factor also takes far less scratch.
    if min(library.result.shape[-2:]) > FEW_READS:
        return ["halves", "halves of one"]
    return ["halves of one", "halves"]


class Matmul:
    """Its factors may have up to two axes of batches."""

    def __init__(
        self,
        assembly: Assembly,
        library: Library,
        epilogue: Epilogue,
        method: Method,
        config: Config,
    ) -> None:
        self._assembly, self._library, self._epilogue = assembly, library, epilogue
        self._method = method
        *self._batches, rows, columns = epilogue.axes
        left, right = library_calls.get_factors(library)
        self._factors = (
            Factor.of(left, rows, is_left=True),
            Factor.of(right, columns, is_left=False),
        )
        if method == "halves of one" and columns.extent > rows.extent:
            self._factors = self._factors[::-1]  # only a dot's left side can come from registers
        self._depth = library_calls.get_reduction_length(library)
        self.config = config = self._fitted(config)
        tiles = self._count_tiles(config.rows, config.columns)
        self._part = self._part_length(tiles)
        self._parts = Axis("part", cdiv(self._depth, self._part))
        self._tiles = tiles * self._parts.extent

    @property
    def shared_bytes(self) -> int:
        """Two fp16 halves take as much as the fp32 element that they stand for."""
        size = itemsize(self._library.result.dtype)
        return self.config.shared_bytes(size, converts_rows=self._method == "halves of one")

    def _count_tiles(self, rows: int, columns: int) -> int:
        left, right = (factor.axis.extent for factor in self._factors)
        return extent(self._batches) * cdiv(left, rows) * cdiv(right, columns)

    def _part_length(self, tiles: int) -> int:
        """With too few tiles to fill the card, the sum is cut into parts."""
        if self._depth <= self.config.depth:
            return self.config.depth
        parts = max(1, min(ENOUGH_PROGRAMS // tiles, MOST_PARTS, self._depth // SHORTEST_PART))
        return min(LONGEST_PART, PART_MULTIPLE * cdiv(self._depth, parts * PART_MULTIPLE))

    def _fitted(self, config: Config) -> Config:
        left, right = (factor.axis.extent for factor in self._factors)
        rows, columns = block_for(left, 16, config.rows), block_for(right, 16, config.columns)
        is_short = self._method != "plain" and self._depth <= LONGEST_COARSE_SUM
        depth = block_for(self._depth, 16, min(config.depth, 32 if is_short else PART_MULTIPLE))
        warps = min(config.warps, MOST_WARPS if rows * columns > 64 * 64 else 4)
        by_descriptor = config.by_descriptor and self._method == "halves"
        return Config(rows, columns, depth, warps, config.stages, by_descriptor)

    def write(self) -> str:
        """Adds its launches to the assembly, and says how they are tiled."""
        stage, last = self._stages()
        if self._method == "plain":
            self._multiply_plainly(stage)
        else:
            self._redo(stage, flags=self._multiply_halves(stage))
        if last:
            self._add_parts(last)
        config = self.config
        tiles = f"{config.rows} x {config.columns} x {config.depth} tiles"
        return f"{tiles}{' through TMA' if config.by_descriptor else ''}, {config.launch}"

    def _stages(self) -> tuple[Stage, Stage | None]:
        """What becomes of a tile's `product`. If the sum is cut into parts, their total follows."""
        epilogue, operands = self._epilogue, self._library.operands
        term = None
        if len(operands) > 2:
            bias = operands[0]
            strides = library_calls.get_broadcast_strides(bias)
            index = dense(epilogue.axes[len(epilogue.axes) - len(strides) :], strides)
            term = Load(bias.buffer, index, TRUE, "0.0")
        product = computed("product", [*epilogue.axes, self._parts])
        if self._parts.extent == 1:
            return with_result(epilogue, lambda tap: product, term), None
        left, right = self._factors
        layout = flattened([right.axis, left.axis, *self._batches[::-1], self._parts])
        sums = self._assembly.scratch("float32", layout.highest + 1)
        parts: list[Value] = [
            Load(sums, layout.substituted({self._parts: Index((), part)}), TRUE, "0.0")
            for part in range(self._parts.extent)
        ]
        total = values.folded("{0} + {1}", parts)
        return Stage((Store(sums, layout, product),)), with_result(epilogue, lambda _: total, term)

    def _locate(self, tile: Tile, number: str, parts: Axis) -> None:
        rows, columns = (factor.axis.extent for factor in self._factors)
        counts = f"tl.cdiv({rows}, ROW_BLOCK), tl.cdiv({columns}, COLUMN_BLOCK)"
        tile.write(f"plane, row_tile, column_tile = tile_of({number}, {counts})")
        tile.bind("plane", [parts, *self._batches[::-1]])

    def _begin(self, tile: Tile, number: str) -> None:
        self._locate(tile, number, self._parts)
        for name, factor in zip(("row", "column"), self._factors, strict=True):
            size = f"{name.upper()}_BLOCK"
            tile.write(
                f"{name}s = {name}_tile * {size} + tl.arange(0, {size})",
                f"has_{name} = {name}s < {factor.axis.extent}",
            )

    def _finish(self, tile: Tile, stage: Stage) -> None:
        rows, columns = (
            Lanes(name, (factor.axis,), f"{name}_tile * {size}", size)
            for name, size, factor in zip(
                ("row", "column"), ("ROW_BLOCK", "COLUMN_BLOCK"), self._factors, strict=True
            )
        )
        tile.finish(stage, (rows, columns))

    def _constants(self, depth: int) -> dict[str, int]:
        rows, columns = self.config.rows, self.config.columns
        return {"ROW_BLOCK": rows, "COLUMN_BLOCK": columns, "DEPTH_BLOCK": depth}

    def _rows_of(self, tile: Tile, factor: Factor, name: str, lanes: str) -> str:
        """Pointers to the tile's rows of a factor, as the model has it."""
        batch = tile.integer(dense(self._batches, factor.batch_strides))
        offsets = f"{lanes}.to(tl.int64) * {factor.row_stride}"
        start = tile.pointer(factor.buffer, name)
        return f"{start} + {offsets}" if batch == "0" else f"{start} + ({batch}) + {offsets}"

    @property
    def _precision(self) -> str:
        is_narrow = self._library.result.dtype != "float32"
        return "native" if is_narrow else "tf32" if self._library.allows_tf32 else "ieee"

    def _multiply_plainly(self, stage: Stage) -> None:
        tile, config = Tile(self._assembly), self.config
        self._write_plain_tile(tile, "tl.program_id(0)", stage)
        depth, stages = (16, 1) if self._precision == "ieee" else (config.depth, config.stages)
        title = self._library.function
        tile.launch(title, self._constants(depth), self._tiles, config.warps, stages)

    def _redo(self, stage: Stage, flags: str) -> None:
        """The tiles for which the halves were not accurate enough."""
        tile, count = Tile(self._assembly), self._tiles
        share = block_for(cdiv(count, REDOING_PROGRAMS), 1, 1024)
        is_done = tile.pointer(flags, "is_done")
        tile.write(f"first_tile = tl.program_id(0) * {share}")
        with tile.under(f"if all_are_set({is_done}, first_tile, {count}, {share})"):
            tile.write("return")
        with (
            tile.under(f"for number in range(first_tile, min(first_tile + {share}, {count}))"),
            tile.under(f"if tl.load({is_done} + number) == 0"),
        ):
            self._write_plain_tile(tile, "number", stage)
        warps = max(4, self.config.rows * self.config.columns // REDONE_PER_WARP)
        tile.launch("redo_in_fp32", self._constants(16), cdiv(count, share), warps)

    def _write_plain_tile(self, tile: Tile, number: str, stage: Stage) -> None:
        self._begin(tile, number)
        left, right = self._factors
        arguments = [self._rows_of(tile, left, "left", "rows"), "has_row"]
        arguments += [self._rows_of(tile, right, "right", "columns"), "has_column"]
        arguments.append(tile.integer(self._parts.index * self._part))
        sizes = {"DEPTH": self._depth, "PART": self._part, "DEPTH_BLOCK": "DEPTH_BLOCK"}
        strides = {"LEFT_STRIDE": left.depth_stride, "RIGHT_STRIDE": right.depth_stride}
        constants = sizes | strides | {"PRECISION": f'"{self._precision}"'}
        tile.write(f"product = {call('plain_product', arguments, constants)}")
        self._finish(tile, stage)

    def _multiply_halves(self, stage: Stage) -> str:
        """Gives the flags of the tiles that it finished."""
        tile, config = Tile(self._assembly), self.config
        self._begin(tile, "tl.program_id(0)")
        tile.write(f"product, is_good = {self._product_of_halves(tile)}")
        flags = self._assembly.scratch("int8", self._tiles)
        is_done = tile.pointer(flags, "is_done")
        tile.write(f"tl.store({is_done} + tl.program_id(0), is_good.to(tl.int8))")
        with tile.under("if is_good"):
            self._finish(tile, stage)
        own = {"BY_DESCRIPTOR": config.by_descriptor} if self._method == "halves" else {}
        title, blocks = self._library.function, self._constants(config.depth)
        tile.launch(title, blocks | own, self._tiles, config.warps, config.stages)
        return flags

    def _product_of_halves(self, tile: Tile) -> str:
        (left, right), config = self._factors, self.config
        constants: dict[str, object] = {"PART": self._part, "DEPTH_BLOCK": "DEPTH_BLOCK"}
        if self._method == "halves":
            template = "product_of_halves"
            arguments, constants["LAST_ROW"] = self._halves(tile, left, "row", config.rows)
            constants["BY_DESCRIPTOR"] = "BY_DESCRIPTOR"
        else:
            template = "product_splitting_left"
            first = tile.integer(self._parts.index * self._part)
            arguments = [self._rows_of(tile, left, "left", "rows"), first, "has_row"]
            constants |= {"DEPTH": self._depth, "DEPTH_STRIDE": left.depth_stride}
        more, constants["LAST_COLUMN"] = self._halves(tile, right, "column", config.columns)
        return call(template, [*arguments, *more], constants)

    def _halves(self, tile: Tile, factor: Factor, name: str, block: int) -> tuple[list[str], int]:
        """Splits the factor beforehand. Gives the arguments for it, and its very last row."""
        batches = self._batches[::-1] if any(factor.batch_strides) else []  # or all share one
        planes, rows = flattened([self._parts, *batches]), factor.axis.extent
        count = (planes.highest + 1) * rows
        if count >= 2**31:
            raise Unsupported("it has too many rows")
        halves, notes = self._split(factor, planes.highest + 1)
        parameter = tile.pointer(halves, f"{name}_halves")
        if self.config.by_descriptor:
            kind = f"tensordesc<fp16[{block}, {self.config.depth}]>"
            tile.descriptors[halves] = Argument(
                parameter, kind, halves, rows=(count, 2 * self._part)
            )
        first = f"{tile.integer(planes * rows)} + {name}_tile * {name.upper()}_BLOCK"
        notes = tile.pointer(notes, f"{name}_notes")
        return [parameter, notes, first.removeprefix("0 + "), f"has_{name}"], count - 1

    def _split(self, factor: Factor, planes: int) -> tuple[str, str]:
        """Launches `split_rows`, and gives its halves and its notes."""
        rows = factor.axis.extent
        halves = self._assembly.scratch("float16", planes * rows * 2 * self._part)
        notes = self._assembly.scratch("float32", planes * rows * 2)
        if factor.depth_stride == 1 or factor.row_stride != 1:
            depth = block_for(self._part, 16, 2048)
            across = block_for(rows, 1, 2048 // depth)
        else:  # it is transposed on the way
            across, depth = (32, 128) if planes * rows >= 32 * 2 * ENOUGH_PROGRAMS else (16, 256)
        sizes = {
            "ROWS": rows,
            "DEPTH": self._depth,
            "PARTS": self._parts.extent,
            "PART": self._part,
            "HEADS": self._batches[-1].extent if self._batches else 1,
            "BATCH_STRIDES": (0,) * (2 - len(factor.batch_strides)) + factor.batch_strides,
            "ROW_STRIDE": factor.row_stride,
            "DEPTH_STRIDE": factor.depth_stride,
        }
        self._assembly.launch_template(
            "split_rows",
            {"source": factor.buffer, "halves": halves, "notes": notes},
            sizes,
            {"ROW_BLOCK": across, "DEPTH_BLOCK": block_for(self._part, 16, depth)},
            (planes * cdiv(rows, across),),
            warps=8 if across * depth > 2048 else 4,
        )
        return halves, notes

    def _add_parts(self, stage: Stage) -> None:
        tile, (_, right) = Tile(self._assembly), self._factors
        self._locate(tile, "tl.program_id(0)", Axis("none", 1))
        self._finish(tile, stage)
        rows, columns = 16, block_for(right.axis.extent, 16, 32)
        programs = self._count_tiles(rows, columns)
        tile.launch("add_parts", {"ROW_BLOCK": rows, "COLUMN_BLOCK": columns}, programs, 4)

"""Writes the launches of one GEMM, in any layout, with split-K and its epilogue.

"gemm" multiplies in the operands' own type. "fp16x3" reaches fp32's accuracy on tensor cores, as
three products of fp16 halves. "fp16x3-on-load" splits the larger operand as it is loaded. With a
short K and a large result, each program of "fp16x3" takes a strip of tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Stage, Store, require, values
from kernelopt.engine.codegen.ir.index import Axis, apply_strides, cdiv, extent, flatten
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load
from kernelopt.engine.codegen.library.batch import (
    Count,
    count_blocks,
    count_points,
    find_last,
    put_batch_last,
)
from kernelopt.engine.codegen.library.epilogue import Epilogue
from kernelopt.engine.codegen.library.template_calls import launch_template, write_call
from kernelopt.engine.codegen.library.tile import TileKernel, make_tile_value, substitute_result
from kernelopt.engine.codegen.library.tile_config import (
    ENOUGH_PROGRAMS,
    MAX_BLOCK,
    TileConfig,
    choose_block,
)
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.tidy import Caption
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, View, itemsize

Method = Literal["fp16x3", "fp16x3-on-load", "gemm"]

SHORT_K = 256  # up to here the baseline's error is too small to hide a block's bias
MAX_K_PER_SPLIT = 2**21  # so that offsets within a tile fit in 32 bits
SPLIT_MULTIPLE = 64
MIN_K_PER_SPLIT = 1024
MAX_SPLIT_K = 64
FALLBACK_PROGRAMS = 512  # one for each tile would take long just to find nothing to do
FALLBACK_PER_WARP = 1024  # elements of a tile. With more, the loop over tiles spills
MAX_WARPS = 8  # more leave each thread too few registers
MAX_STRIP_K = 128  # whose halves a program can hold
TMA_MULTIPLE = 4  # of a row's length in fp32, so that each row starts at a multiple of 16 bytes

GEMM = Caption("matmul", "Computes a matmul, one tile of its result in each program.")
FP16X3 = Caption("matmul", "Computes an fp32 matmul from fp16 halves,")
FALLBACK = Caption("redo_in_fp32", "and redoes any inaccurate tile in fp32.")
SPLIT_K_SUM = Caption("add_parts", "K is split, so a last launch adds the parts.")


@dataclass(frozen=True)
class Config(TileConfig):
    use_tma: bool = False
    strip: int = 1  # tiles that one program computes side by side

    def _list_moves(self) -> Iterator[dict[str, Any]]:
        yield from super()._list_moves()
        yield {"use_tma": not self.use_tma}


@dataclass(frozen=True)
class Operand:
    """An operand is a matrix whose rows run along K, on either side of the product."""

    buffer: str
    axis: Axis  # of the result
    batch_strides: tuple[int, ...]
    row_stride: int
    k_stride: int
    is_aligned: bool

    @classmethod
    def read(cls, view: View, axis: Axis, *, is_right: bool) -> "Operand":
        *batch_strides, first, second = view.stride
        row_stride, k_stride = (second, first) if is_right else (first, second)
        return cls(view.buffer, axis, tuple(batch_strides), row_stride, k_stride, view.is_aligned)


class Matmul:
    """A matmul writes the launches of one GEMM, whose operands have up to two batch axes."""

    def __init__(
        self,
        builder: PlanBuilder,
        library: Library,
        epilogue: Epilogue,
        method: Method,
        config: Config,
    ) -> None:
        self._builder, self._library, self._epilogue = builder, library, epilogue
        self._method = method
        *self._batches, rows, columns = epilogue.axes
        left, right = library_calls.get_factors(library)
        self._operands = (
            Operand.read(left, rows, is_right=False),
            Operand.read(right, columns, is_right=True),
        )
        if method == "fp16x3-on-load" and columns.extent > rows.extent:
            self._operands = self._operands[::-1]  # only a dot's left side can come from registers
        self._k = library_calls.get_reduction_length(library)
        self.config = config = self._fit(config)
        left_rows, right_rows = (operand.axis.extent for operand in self._operands)
        tiles = cdiv(left_rows, config.block_m) * cdiv(right_rows, config.block_n)
        tiles *= extent(self._batches)  # at the largest batch, for which the plan is tuned
        self._k_per_split = self._choose_k_per_split(tiles)
        self.splits = Axis("part", cdiv(self._k, self._k_per_split))
        self._max_tiles = tiles * self.splits.extent
        self._strips = self._count_tiles(config.block_m, config.block_n * config.strip)
        self._tiles = self._strips * (config.strip * self.splits.extent)
        size = itemsize(library.result.dtype)  # two fp16 halves take as much as one fp32
        converts_left = method == "fp16x3-on-load"
        self.shared_bytes = config.estimate_shared_bytes(size, converts_left=converts_left)
        if config.strip > 1:  # it holds all of K, beside the result on its way out
            held = (config.block_m + config.num_stages * config.block_n) * self._k_per_split
            self.shared_bytes = (held + config.block_m * config.block_n) * size

    def _count_tiles(self, rows: int, columns: int) -> Count:
        left, right = (count_points(operand.axis) for operand in self._operands)
        planes = count_points(*self._batches)
        return planes * count_blocks(left, rows) * count_blocks(right, columns)

    def _choose_k_per_split(self, tiles: int) -> int:
        """Return the length of each split-K slice. K is split if few tiles would idle SMs."""
        if self._k <= self.config.block_k:
            return self.config.block_k
        splits = max(1, min(ENOUGH_PROGRAMS // tiles, MAX_SPLIT_K, self._k // MIN_K_PER_SPLIT))
        return min(MAX_K_PER_SPLIT, SPLIT_MULTIPLE * cdiv(self._k, splits * SPLIT_MULTIPLE))

    def _fit(self, config: Config) -> Config:
        rows, columns = self._choose_sides(config.block_m, config.block_n)
        is_short = self._method != "gemm" and self._k <= SHORT_K
        block_k = choose_block(self._k, 16, min(config.block_k, 32 if is_short else SPLIT_MULTIPLE))
        warps = min(config.num_warps, MAX_WARPS if rows * columns > 64 * 64 else 4)
        can_use_tma = self._method == "fp16x3" or (self._method != "gemm" and self._is_left_dense)
        use_tma = config.use_tma and can_use_tma
        # A strip's last tiles may lie past the end, and only so far are they masked.
        can_hold = self._method == "fp16x3" and self._k <= MAX_STRIP_K
        strip = choose_block(config.strip, 1, MAX_BLOCK // columns) if can_hold else 1
        return Config(rows, columns, block_k, warps, config.num_stages, use_tma, strip)

    def _choose_sides(self, *largest: int) -> Iterator[int]:
        """Yield a tile's block of each operand. One that the epilogue reduces must be whole."""
        reduced = {axis for reduce in self._epilogue.stage.reductions for axis in reduce.over}
        for axis, limit in zip((it.axis for it in self._operands), largest, strict=True):
            yield choose_block(axis.extent, 16, MAX_BLOCK if axis in reduced else limit)

    @property
    def _is_left_dense(self) -> bool:
        """Return whether TMA can read the left operand as it is, as one matrix of aligned rows."""
        left, k = self._operands[0], Axis("k", self._k)
        axes = [*self._batches, left.axis, k]
        index = apply_strides(axes, [*left.batch_strides, left.row_stride, left.k_stride])
        is_aligned = left.is_aligned and self._k % TMA_MULTIPLE == 0
        return is_aligned and index == flatten(axes[::-1]) and extent(axes[:-1]) < 2**31

    def write(self) -> None:
        """Add the launches to the builder."""
        stage, last = self._make_stages()
        if self._method == "gemm":
            self._launch_gemm(stage)
        elif self.config.strip > 1:
            self._launch_fallback(stage, flags=self._launch_strips(stage))
        else:
            self._launch_fallback(stage, flags=self._launch_fp16x3(stage))
        if last:
            self._launch_split_k_sum(last)

    def _make_stages(self) -> tuple[Stage, Stage | None]:
        """Return the stage that stores a tile's `product` and, with split-K, the one that sums."""
        epilogue, operands = self._epilogue, self._library.operands
        term = None
        if len(operands) > 2:
            bias = operands[0]
            strides = library_calls.get_broadcast_strides(bias)
            index = apply_strides(epilogue.axes[len(epilogue.axes) - len(strides) :], strides)
            term = Load(bias.buffer, index, TRUE, "0.0")
        product = make_tile_value("product", [*epilogue.axes, self.splits])
        if self.splits.extent == 1:
            return substitute_result(epilogue, lambda tap: product, term), None
        left, right = self._operands
        axes = put_batch_last([right.axis, left.axis, *self._batches[::-1], self.splits])
        layout, sums = flatten(axes), self._builder.add_scratch("float32", count_points(*axes))
        places = (layout.substitute(point) for point in rewrites.list_points([self.splits]))
        total = values.fold_pairwise(Operator.ADD, [Load(sums, at, TRUE, "0.0") for at in places])
        last = substitute_result(epilogue, lambda tap: total, term)
        return Stage((Store(sums, layout, product),)), last

    def _locate(self, tile: TileKernel, number: str, splits: Axis) -> None:
        rows, columns = (count_points(operand.axis) for operand in self._operands)
        counts = f"tl.cdiv({rows}, ROW_BLOCK), tl.cdiv({columns}, COLUMN_BLOCK)"
        if self.config.strip == 1:
            tile.write(f"plane, row_tile, column_tile = tile_of({number}, {counts})")
        else:
            strip = tile.name_size("STRIP", self.config.strip)
            counts = f"tl.cdiv({rows}, ROW_BLOCK), tl.cdiv({columns}, COLUMN_BLOCK * {strip})"
            tile.write(
                f"plane, row_tile, strip_tile = tile_of({number} // {strip}, {counts})",
                f"column_tile = strip_tile * {strip} + {number} % {strip}",
            )
        tile.bind("plane", [splits, *self._batches[::-1]])

    def _begin(self, tile: TileKernel, number: str) -> None:
        self._locate(tile, number, self.splits)
        for name, operand in zip(("row", "column"), self._operands, strict=True):
            _write_lanes(tile, name, operand)

    def _finish(self, tile: TileKernel, stage: Stage) -> None:
        left, right = self._operands
        tile.finish(stage, {"row": [left.axis], "column": [right.axis]})

    def _make_constants(self, block_k: int) -> dict[str, int]:
        rows, columns = self.config.block_m, self.config.block_n
        return {"ROW_BLOCK": rows, "COLUMN_BLOCK": columns, "DEPTH_BLOCK": block_k}

    def _write_factor(self, tile: TileKernel, operand: Operand, side: str, lanes: str) -> str:
        """Write the pointers to the tile's rows of an operand, and their mask, as one variable."""
        batch = tile.write_index(apply_strides(self._batches, operand.batch_strides))
        start = tile.name_pointer(operand.buffer, f"{side}_ptr")
        start += "" if batch == "0" else f" + ({batch})"
        tile.write(f"{side} = {start} + {lanes}s.to(tl.int64) * {operand.row_stride}, has_{lanes}")
        return side

    @property
    def _is_ieee(self) -> bool:
        return self._library.result.dtype == "float32" and not self._library.allows_tf32

    def _launch_gemm(self, stage: Stage) -> None:
        tile, config = TileKernel(self._builder), self.config
        self._write_gemm_tile(tile, "tl.program_id(0)", stage)
        if self._is_ieee:
            config = replace(config, block_k=16, num_stages=1)
        blocks = self._make_constants(config.block_k)
        tile.launch(GEMM, blocks, self._tiles, config.num_warps, config.num_stages)

    def _launch_fallback(self, stage: Stage, flags: str) -> None:
        """Compute again, in fp32, the tiles for which fp16x3 was not accurate enough."""
        tile, count = TileKernel(self._builder), self._tiles
        share = choose_block(cdiv(self._max_tiles, FALLBACK_PROGRAMS), 1, 1024)
        is_done = tile.name_pointer(flags, "is_done")
        block, end = tile.name_size("TILE_BLOCK", share), tile.name_size("TILES", count)
        tile.write(f"first = tl.program_id(0) * {block}", f"tiles = first + tl.arange(0, {block})")
        with tile.nest(f"if tl.min(tl.load({is_done} + tiles, tiles < {end}, 1).to(tl.int32))"):
            tile.write("return")
        with (
            tile.nest(f"for number in range(first, min(first + {block}, {end}))"),
            tile.nest(f"if tl.load({is_done} + number) == 0"),
        ):
            self._write_gemm_tile(tile, "number", stage)
        warps = max(4, self.config.block_m * self.config.block_n // FALLBACK_PER_WARP)
        tile.launch(FALLBACK, self._make_constants(16), count_blocks(count, share), warps)

    def _write_gemm_tile(self, tile: TileKernel, number: str, stage: Stage) -> None:
        self._begin(tile, number)
        left, right = self._operands
        arguments = [
            self._write_factor(tile, left, "left", "row"),
            self._write_factor(tile, right, "right", "column"),
            tile.write_index(self.splits.index * self._k_per_split),
        ]
        constants: dict[str, object] = {"DEPTH": self._k, "PART": self._k_per_split}
        constants |= {"STRIDES": (left.k_stride, right.k_stride), "BLOCK": "DEPTH_BLOCK"}
        template = "dot_in_fp32" if self._is_ieee else "dot_on_tensor_cores"
        tile.write(f"product = {write_call(template, arguments, constants)}")
        self._finish(tile, stage)

    def _launch_fp16x3(self, stage: Stage) -> str:
        """Add the fp16x3 kernel, and return the flags of the tiles that it finished."""
        tile, config = TileKernel(self._builder), self.config
        self._begin(tile, "tl.program_id(0)")
        tile.write(f"product, is_good = {self._write_fp16x3_call(tile)}")
        flags = self._builder.add_scratch("int8", self._tiles)
        is_done = tile.name_pointer(flags, "is_done")
        tile.write(f"tl.store({is_done} + tl.program_id(0), is_good.to(tl.int8))")
        with tile.nest("if is_good"):
            self._finish(tile, stage)
        blocks = self._make_constants(config.block_k)
        tile.launch(FP16X3, blocks, self._tiles, config.num_warps, config.num_stages)
        return flags

    def _launch_strips(self, stage: Stage) -> str:
        """Add the fp16x3 kernel for a short K, and return the flags of the tiles it finished."""
        tile, config, (left, right) = TileKernel(self._builder), self.config, self._operands
        strip = tile.name_size("STRIP", config.strip)
        width = tile.name_size("STRIP_BLOCK", config.strip * config.block_n)
        rows, columns = count_points(left.axis), count_points(right.axis)
        counts = f"tl.cdiv({rows}, ROW_BLOCK), tl.cdiv({columns}, {width})"
        tile.write(f"plane, row_tile, strip_tile = tile_of(tl.program_id(0), {counts})")
        tile.bind("plane", [self.splits, *self._batches[::-1]])
        _write_lanes(tile, "row", left)
        _write_lanes(tile, "strip", right)
        load = "by_tma" if config.use_tma else "by_pointer"
        constants = {"PART": self._k_per_split, "BLOCK": "DEPTH_BLOCK"}
        pass_left = self._pass_halves(tile, left, "row", config.block_m)
        pass_right = self._pass_halves(tile, right, "column", config.block_n)
        tile.write(
            f"left = {pass_left('row')}",
            f"held = {write_call('hold_halves', ['left', load], constants)}",
            "row_scale = load_notes(left)[0]",
            f"losses = count_losses(left) + count_losses(({pass_right('strip')}))",
        )
        flags = self._builder.add_scratch("int8", self._tiles)
        is_done = tile.name_pointer(flags, "is_done")
        with tile.nest(f"for at in range({strip})"):
            tile.write(f"column_tile = strip_tile * {strip} + at")
            _write_lanes(tile, "column", right)
            arguments = ["held", "row_scale", "has_row", "right", load, "losses"]
            tile.write(
                f"right = {pass_right('column')}",
                f"product, is_good = {write_call('dot_held_halves', arguments, constants)}",
                f"tl.store({is_done} + tl.program_id(0) * {strip} + at, is_good.to(tl.int8))",
            )
            with tile.nest("if is_good"):
                self._finish(tile, stage)
        blocks = self._make_constants(config.block_k)
        tile.launch(FP16X3, blocks, self._strips, config.num_warps, config.num_stages)
        return flags

    def _write_fp16x3_call(self, tile: TileKernel) -> str:
        (left, right), config = self._operands, self.config
        constants = {"PART": self._k_per_split, "BLOCK": "DEPTH_BLOCK"}
        if self._method == "fp16x3":
            tile.write(f"left = {self._pass_halves(tile, left, 'row', config.block_m)('row')}")
            template, third = "dot_halves", "by_tma" if config.use_tma else "by_pointer"
        else:
            template = "dot_streaming_left" if config.use_tma else "dot_splitting_left"
            third = tile.write_index(self.splits.index * self._k_per_split)
            if config.use_tma:
                tile.write(f"left = {self._pass_matrix(tile, left)}")
            else:
                self._write_factor(tile, left, "left", "row")
                constants = {"DEPTH": self._k, "STRIDE": left.k_stride, **constants}
        tile.write(f"right = {self._pass_halves(tile, right, 'column', config.block_n)('column')}")
        return write_call(template, ["left", "right", third], constants)

    def _pass_matrix(self, tile: TileKernel, left: Operand) -> str:
        """Return the left factor as it lies in fp32, with all its planes in one matrix."""
        shape = count_points(*self._batches, left.axis), self._k
        block = self.config.block_m, self.config.block_k
        matrix = tile.name_descriptor("left_matrix", left.buffer, shape, block)
        start = tile.write_index(flatten(self._batches[::-1]) * left.axis.extent)
        return f"{matrix}, {'' if start == '0' else f'{start} + '}row_tile * ROW_BLOCK, has_row"

    def _pass_halves(
        self, tile: TileKernel, operand: Operand, name: str, block: int
    ) -> Callable[[str], str]:
        """Split the operand beforehand. The result writes some lanes of it as a factor."""
        batches = self._batches[::-1] if any(operand.batch_strides) else []  # or all share one
        planes, rows = [self.splits, *batches], count_points(operand.axis)
        require(extent([*planes, operand.axis]) < 2**31, "it has too many rows")
        count = count_points(*planes) * rows
        halves, notes = self._launch_split(operand, planes)
        if self.config.use_tma:
            shape, tiles = (count, 2 * self._k_per_split), (block, self.config.block_k)
            parameter = tile.name_descriptor(f"{name}_halves", halves, shape, tiles)
        else:
            last = tile.name_size(f"LAST_{name.upper()}", find_last(count))
            parameter = f"({tile.name_pointer(halves, f'{name}_halves')}, {last})"
        if isinstance(rows, int):
            start = tile.write_index(flatten(planes) * rows)
        else:
            start = f"({tile.write_index(flatten(planes))}) * {rows}" if extent(planes) > 1 else "0"
        notes = tile.name_pointer(notes, f"{name}_notes")
        head = f"{parameter}, {notes}, " + ("" if start == "0" else f"{start} + ")
        return lambda lanes: f"{head}{lanes}_tile * {lanes.upper()}_BLOCK, has_{lanes}"

    def _launch_split(self, operand: Operand, planes: Sequence[Axis]) -> tuple[str, str]:
        """Launch `split_rows`, and return its halves and its per-row scales and losses."""
        rows, all_rows = count_points(operand.axis), count_points(*planes, operand.axis)
        halves = self._builder.add_scratch("float16", all_rows * 2 * self._k_per_split)
        notes = self._builder.add_scratch("float32", all_rows * 2)
        if operand.k_stride == 1 or operand.row_stride != 1:
            block_k = choose_block(self._k_per_split, 16, 2048)
            across = choose_block(operand.axis.extent, 1, 2048 // block_k)
        else:  # it is transposed on the way
            has_many = extent([*planes, operand.axis]) >= 32 * 2 * ENOUGH_PROGRAMS
            across, block_k = (32, 128) if has_many else (16, 256)
        sizes = {
            "ROWS": rows,
            "DEPTH": self._k,
            "PARTS": self.splits.extent,
            "PART": self._k_per_split,
            "HEADS": self._batches[-1].extent if self._batches else 1,
            "STRIDES": (0, 0, *operand.batch_strides, operand.row_stride, operand.k_stride)[-4:],
        }
        buffers = {"source": operand.buffer, "halves": halves, "notes": notes}
        blocks = {"ROW_BLOCK": across, "DEPTH_BLOCK": choose_block(self._k_per_split, 16, block_k)}
        grid = [count_points(*planes) * count_blocks(rows, across)]
        warps = 8 if across * block_k > 2048 else 4
        launch_template(self._builder, "split_rows", buffers, sizes, blocks, grid, warps)
        return halves, notes

    def _launch_split_k_sum(self, stage: Stage) -> None:
        tile = TileKernel(self._builder)
        self._locate(tile, "tl.program_id(0)", Axis("none", 1))
        self._finish(tile, stage)
        rows, columns = self._choose_sides(16, 32)
        programs = self._count_tiles(rows, columns)
        tile.launch(SPLIT_K_SUM, {"ROW_BLOCK": rows, "COLUMN_BLOCK": columns}, programs, 4)


def _write_lanes(tile: TileKernel, name: str, operand: Operand) -> None:
    """Write the numbers of the operand's rows that one side of a tile spans, and their mask."""
    size = f"{name.upper()}_BLOCK"
    tile.write(
        f"{name}s = {name}_tile * {size} + tl.arange(0, {size})",
        f"has_{name} = {name}s < {count_points(operand.axis)}",
    )

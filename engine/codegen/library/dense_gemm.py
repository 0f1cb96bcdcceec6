"""Reads a 16-bit matmul or a pointwise convolution as a product of matrices that TMA can move."""

from dataclasses import dataclass
from functools import cached_property

from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index, apply_strides, extent, flatten
from kernelopt.engine.codegen.ir.values import TRUE, Load
from kernelopt.engine.codegen.library.batch import is_batch
from kernelopt.engine.codegen.library.call_site import CallSite
from kernelopt.engine.codegen.library.tile import make_tile_value, substitute_result
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, View, itemsize
from kernelopt.engine.gates.static import pointer_argument

NARROW_TYPES = ("float16", "bfloat16")
ALIGNMENT = 8  # of a row's length, in elements, so that each row starts at a multiple of 16 bytes


@dataclass(frozen=True)
class Factor:
    """A factor is an operand with one row for each row or column of the result, and K columns."""

    buffer: str
    is_transposed: bool  # in memory


@dataclass(frozen=True)
class DenseGemm:
    """This is `left @ right.T`, and its epilogue over the result's rows and columns."""

    site: CallSite
    left: Factor
    right: Factor
    rows: tuple[Axis, ...]  # the first is the fastest
    columns: Axis
    k: int
    term: Load | None  # what the call itself adds

    @property
    def bias(self) -> str | None:
        """Return the term's buffer if it is a vector along the columns, which can start a sum."""
        return self.term.pointer if self.term and self.term.index == self.columns.index else None

    @cached_property
    def stage(self) -> Stage:
        """Return the epilogue of a tile called `product`, which includes any bias."""
        product = make_tile_value("product", [*self.rows, self.columns])
        term = None if self.bias else self.term
        return substitute_result(self.site.epilogue, lambda tap: product, term)

    @cached_property
    def tiled_loads(self) -> list[Load]:
        return [load for load in self.stage.loads if load.pointer in self._tiled]

    @cached_property
    def tiled_stores(self) -> list[str]:
        return [store.pointer for store in self.stage.stores if store.pointer in self._tiled]

    def count_bytes(self, pointers: list[str]) -> int:
        """Return the size of one element of each buffer together."""
        return sum(itemsize(self.site.region.get_buffer(pointer).dtype) for pointer in pointers)

    @cached_property
    def _tiled(self) -> set[str]:
        """Return the epilogue's pointers that TMA can serve: whole matrices like the result."""
        stage, dense = self.stage, flatten([self.columns, *self.rows])
        uses = [(it.pointer, it.index == dense and it.is_plain) for it in stage.loads]
        for store in stage.stores:
            is_whole = store.mask is TRUE and store.value.axes == dense.axes
            uses.append((store.pointer, store.index == dense and is_whole))
        region, odd = self.site.region, {pointer for pointer, is_dense in uses if not is_dense}
        return {
            pointer
            for pointer, _ in uses
            if pointer not in odd
            and region.get_buffer(pointer).dtype in (*NARROW_TYPES, "float32")
            and pointer_argument(region, (), pointer, "").divisible
        }


def read_dense_gemm(site: CallSite) -> DenseGemm:
    """Return the site as a dense GEMM, or raise `Unsupported`."""
    call, epilogue = site.call, site.epilogue
    require(call.result.dtype in NARROW_TYPES, "it is not in 16 bits")
    require(site.uses_whole_result and epilogue.is_pointwise, "its epilogue crops or reduces")
    first, columns, *pixels = epilogue.axes
    if call.function == "convolution":
        require(_is_pointwise(call), "it is no pointwise convolution")
        (left, right, *terms), rows = call.operands, (*pixels[::-1], first)
        right_strides, term_axes = right.stride[:2], [columns]
    else:
        require(not pixels and not library_calls.is_scaled(call), "it is batched or scaled")
        (*terms, left, right), rows = call.operands, (first,)
        right_strides, term_axes = right.stride[::-1], [first, columns]
    k = Axis("k", library_calls.get_reduction_length(call))
    require(columns.extent % ALIGNMENT == 0, "the rows of its result are not aligned")
    require(1 < extent(rows) <= MAX_INT32_OFFSET, "it has one row, or too many")
    factors = (
        _read_factor(left, apply_strides([first, k, *pixels], left.stride), rows, k),
        _read_factor(right, apply_strides([columns, k], right_strides), (columns,), k),
    )
    term = None
    for view in terms:
        strides = library_calls.get_broadcast_strides(view)
        index = apply_strides(term_axes[len(term_axes) - len(strides) :], strides)
        term = Load(view.buffer, index, TRUE, "0.0")
    return DenseGemm(site, *factors, rows, columns, k.extent, term)


def _is_pointwise(call: Library) -> bool:
    options, window = call.keywords, call.operands[1].shape[2:]
    is_dense = not options["transposed"] and {options["groups"], *options["stride"], *window} == {1}
    return is_dense and not any(options["padding"])


def _read_factor(view: View, index: Index, rows: tuple[Axis, ...], k: Axis) -> Factor:
    require(view.is_aligned, "an operand is not aligned")
    if index == flatten([k, *rows]) and k.extent % ALIGNMENT == 0:
        return Factor(view.buffer, is_transposed=False)
    is_fixed = not any(map(is_batch, rows))
    if index == flatten([*rows, k]) and is_fixed and extent(rows) % ALIGNMENT == 0:
        return Factor(view.buffer, is_transposed=True)
    raise Unsupported("an operand is no dense matrix with aligned rows")

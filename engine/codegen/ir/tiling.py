"""Tilings, which map a stage's axes to programs and blocks by how it accesses memory."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelopt.engine.codegen.ir.errors import require
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent
from kernelopt.engine.codegen.ir.stage import Stage
from kernelopt.engine.codegen.ir.values import Gather

# An access that touches less than this share of the largest one does not shape the tiles.
HEAVY_SHARE = 1 / 32
SHORT_RUN = 64
RUN_LENGTHS = (16, 512)  # how much a block's dimension spans at least, in each of two tilings
MAX_PERSISTENT_ROW = 32768
MIN_LOOPED_ROW = 16
MAX_BLOCK = 16384
COALESCED = 32
LONG_RUN = 256
ENOUGH_PROGRAMS = 256
MAX_PADDING = 1.15
VECTOR = 8  # 16-bit elements in the widest load
MIN_RAGGED_ROW = 2048


def is_ragged(length: int) -> bool:
    """Return whether a mask that ends there makes Triton load a long row without vectors."""
    return length >= MIN_RAGGED_ROW and length % VECTOR > 0


@dataclass(frozen=True)
class Dim:
    """A dimension of a kernel is a group of axes that are walked as one, the first fastest.

    Each program has one point of a "program" dimension, and a range of a "block" dimension. A
    reduction's row is held "whole" in registers, or walked in a "loop".
    """

    axes: tuple[Axis, ...]
    mode: Literal["program", "block", "whole", "loop"]
    step: int = 1  # between programs; the last one steps back to stay in range
    limit: int = MAX_BLOCK  # of a block's size
    stages: int = 1  # of a loop's pipeline, which loads that many iterations at once

    @property
    def extent(self) -> int:
        return extent(self.axes)

    @property
    def max_block(self) -> int:
        whole = 1 << (self.extent - 1).bit_length()
        return whole if self.mode == "whole" else min(whole, self.limit)


@dataclass(frozen=True)
class Tiling:
    """A tiling assigns every axis of a stage to the grid or to the reduction's row."""

    grid: tuple[Dim, ...]  # the first varies fastest from program to program
    row: tuple[Dim, ...]
    tile: tuple[Dim, ...]  # a block's dimensions, the last fastest
    # For each large access, the dimensions that it walks, from the contiguous one. Stores come
    # first, since a short unaligned store costs more than such a load.
    walks: tuple[tuple[Dim, ...], ...]
    per_sample: int = 0  # if set, the grid's last dimension ends at this times a launch's `samples`

    @property
    def extents(self) -> list[int]:
        return [dim.extent for dim in self.tile]

    def choose_blocks(self, elements: int) -> dict[Dim, int]:
        """Return block sizes for a tile of about that many elements: coalesced, and then long."""
        sizes = {dim: dim.max_block if dim.mode == "whole" else 1 for dim in self.tile}

        def count_programs() -> int:
            return math.prod(cdiv(dim.extent, sizes.get(dim, dim.step)) for dim in self.grid)

        def grow(walk: Sequence[Dim], span: int) -> bool:
            """Double the first dimension that has room, unless the walk spans that much."""
            for dim in walk:
                size, span = 2 * sizes[dim], span // sizes[dim]
                if span < 2 or math.prod(sizes.values()) >= elements:
                    break
                is_scarce = dim.mode == "block" and count_programs() < 2 * ENOUGH_PROGRAMS
                is_wasteful = cdiv(dim.extent, size) * size > MAX_PADDING * dim.extent
                is_worth_it = size <= COALESCED or not (is_scarce or is_wasteful)
                if size <= dim.max_block and is_worth_it:
                    sizes[dim] = size
                    return True
            return False

        loops = [[dim for dim in self.row if dim.mode == "loop"]]
        spans = [(self.walks, 2**power) for power in range(1, LONG_RUN.bit_length())]
        for walks, span in (*spans, (loops, elements), ([self.tile[::-1]], elements)):
            while sum(grow(walk, span) for walk in walks):
                continue
        return {dim: size for dim, size in sizes.items() if dim.mode != "whole"}


class Layout:
    """A layout is the order in which a stage accesses memory, and the tilings that suit it.

    `row` holds the axes of the largest reduction or of the scan, and `outer` the stores' other
    axes.
    """

    def __init__(self, stage: Stage) -> None:
        rows = [r.over for r in stage.reductions] + [scan.along.axes for scan in stage.scans]
        self.row = max(rows, key=lambda row: (row <= stage.axes, extent(row)), default=frozenset())
        overlaps = any(row != self.row and row & (self.row | stage.axes) for row in rows)
        require(not overlaps, "its reductions run over overlapping rows")
        self.outer = stage.axes - self.row
        weights: Counter[Index] = Counter()
        for load in stage.loads:  # a gather's index says nothing, unless it is contiguous
            if not isinstance(load, Gather) or 1 in map(load.index.stride, load.index.axes):
                weights[Index(load.index.terms)] += extent(load.address_axes)
        for store in stage.stores:
            weights[Index(store.index.terms)] += extent(store.index.axes)
        self._accesses = [index for index, _ in weights.most_common()]
        self._strides: dict[Axis, list[float]] = {}
        self._indices = {Index(index.terms) for index in stage.indices}
        self._stored = {Index(store.index.terms) for store in stage.stores}
        min_weight = HEAVY_SHARE * max(weights.values())
        self._heavy = [index for index in self._accesses if weights[index] >= min_weight]

    @property
    def longest_row_axis(self) -> Axis:
        return max(sorted(self.row), key=lambda axis: axis.extent)

    def order(self, axes: Collection[Axis], first: Index | None = None) -> list[Axis]:
        """Sort the axes fastest first, by their strides in the largest access that has them."""

        def key(axis: Axis) -> tuple[float, list[float], Axis]:
            if axis not in self._strides:
                self._strides[axis] = [_measure_stride(index, axis) for index in self._accesses]
            return _measure_stride(first, axis) if first else 0, self._strides[axis], axis

        return sorted(axes, key=key)

    def _find_fastest_axis(self, index: Index) -> Axis | None:
        return next(iter(self.order(index.axes, index)), None)

    def group_runs(self, axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
        """Group the neighboring axes that every index steps through as through one axis."""
        runs: list[tuple[Axis, ...]] = []
        for axis in axes:
            last = runs[-1][-1] if runs else None
            if last and all(i.stride(axis) == i.stride(last) * last.extent for i in self._indices):
                runs[-1] += (axis,)
            else:
                runs.append((axis,))
        return runs

    def _take_runs(self, axes: Sequence[Axis], length: int) -> tuple[Axis, ...]:
        taken: tuple[Axis, ...] = ()
        for run in self.group_runs(axes):
            taken += run if extent(taken) < length else ()
        return taken

    def split_row(self, *, whole: bool) -> tuple[Dim, ...] | None:
        """Return the row's dimensions, held whole or in a loop, or None if it cannot be."""
        runs = self.group_runs(self.order(self.row))
        leads = {self._find_fastest_axis(index) for index in self._heavy}
        short = [run for run in runs if run[0] in leads and extent(run) <= SHORT_RUN]
        apart = short[:1] if len(runs) > 1 else []
        rest = tuple(axis for run in runs if run not in apart for axis in run)
        dims = (*(Dim(run, "whole") for run in apart), Dim(rest, "whole" if whole else "loop"))
        if whole:
            return dims if math.prod(d.max_block for d in dims) <= MAX_PERSISTENT_ROW else None
        return dims if extent(rest) >= MIN_LOOPED_ROW else None

    def find_interleaved(self) -> list[Axis]:
        """Return the outer axes that lie between a row's elements in memory."""
        ordered = self.order(self._accesses[0].axes & (self.outer | self.row))
        last = max((ordered.index(axis) for axis in self.row if axis in ordered), default=0)
        return [axis for axis in ordered[:last] if axis in self.outer]

    def list_tilings(self, row: tuple[Dim, ...] = (), apart: Dim | None = None) -> list[Tiling]:
        """Return the tilings, best guess first. `apart` must go to programs, not to a block."""
        outer = self.outer - set(apart.axes if apart else ())
        found = [self._make_tiling(row, blocks, apart) for blocks in self._list_blocks(outer)]
        return list(dict.fromkeys(found))

    def _list_blocks(self, outer: frozenset[Axis]) -> Iterator[list[tuple[Axis, ...]]]:
        ordered = self.order(outer)
        crossing = [
            index
            for index in self._heavy
            if (lead := self._find_fastest_axis(index)) in outer and lead != ordered[0]
            if index.stride(ordered[0]) or not self.row
        ]
        if crossing:  # two large accesses are contiguous along different axes
            across = self.order(outer & crossing[0].axes, crossing[0])
            near = list(itertools.takewhile(lambda axis: axis != across[0], ordered))
            for length in RUN_LENGTHS:
                first = self._take_runs(near, 4 * length)
                far = list(itertools.takewhile(lambda axis, a=first: axis not in a, across))  # type: ignore[misc]
                yield [first, self._take_runs(far, 4 * length)]
            return
        if self.row:
            if between := [axis for axis in self.find_interleaved() if axis in outer]:
                yield [tuple(between)]
                if extent(between) > SHORT_RUN:
                    return
        else:
            for length in RUN_LENGTHS:
                first = self._take_runs(ordered, length)
                yield [first, self._take_runs(ordered[len(first) :], SHORT_RUN)]
        yield [tuple(ordered)]

    def _make_tiling(
        self, row: tuple[Dim, ...], blocks: list[tuple[Axis, ...]], apart: Dim | None
    ) -> Tiling:
        dims = [Dim(axes, "block") for axes in blocks if axes]
        given = [apart] if apart else []
        rest = self.outer - {axis for dim in (*dims, *given) for axis in dim.axes}
        if not dims and not row:
            dims = [Dim((), "block")]
        firsts = self.order([dim.axes[0] for dim in (*dims, *row) if dim.axes])
        tile = sorted((*dims, *row), key=lambda d: -firsts.index(d.axes[0]) if d.axes else 0)
        heavy = sorted(self._heavy, key=lambda index: index not in self._stored)
        walks = dict.fromkeys(self._find_walk(index, tile) for index in heavy)
        if sum(dim in {walk[0] for walk in walks if walk} for dim in dims) > 1:
            dims.sort(key=lambda dim: dim.extent)  # finish the short side while it is in cache
        programs = [Dim(run, "program") for run in self.group_runs(self.order(rest))]
        return Tiling((*dims, *given, *programs), row, tuple(tile), tuple(walks))

    def _find_walk(self, index: Index, tile: Sequence[Dim]) -> tuple[Dim, ...]:
        ordered = self.order(index.axes, index)
        return tuple(dict.fromkeys(dim for axis in ordered for dim in tile if axis in dim.axes))


def _measure_stride(index: Index, axis: Axis) -> float:
    return abs(index.stride(axis)) or math.inf

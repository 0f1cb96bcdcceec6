"""Ways to lay a stage's axes over programs and blocks, chosen from how it walks memory."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.values import Gather, Stage, Unsupported

# An access that touches less than this share of the largest one does not shape the tiles.
HEAVY_SHARE = 1 / 32
SHORT_RUN = 64
RUN_LENGTHS = (16, 512)  # how much a block's dimension spans at least, in each of two tilings
LONGEST_WHOLE_ROW = 32768
SHORTEST_LOOPED_ROW = 16
LARGEST_BLOCK = 16384
COALESCED = 32
LONG_RUN = 256
ENOUGH_PROGRAMS = 256
MOST_PADDING = 1.15
VECTOR = 8  # 16-bit elements in the widest load
SHORTEST_RAGGED_ROW = 2048


def is_ragged(length: int) -> bool:
    """Under a mask that ends there, Triton would load a long row one element at a time."""
    return length >= SHORTEST_RAGGED_ROW and length % VECTOR > 0


@dataclass(frozen=True)
class Dim:
    """Axes that are walked as one, the first fastest.

    A "program" has one point of it, and a "block" a range. A row is held "whole", or in a "loop".
    """

    axes: tuple[Axis, ...]
    mode: Literal["program", "block", "whole", "loop"]
    step: int = 1  # between programs; the last one steps back to stay in range

    @property
    def extent(self) -> int:
        return extent(self.axes)

    @property
    def largest_block(self) -> int:
        whole = 1 << (self.extent - 1).bit_length()
        return whole if self.mode == "whole" else min(whole, LARGEST_BLOCK)


@dataclass(frozen=True)
class Tiling:
    grid: tuple[Dim, ...]  # the first varies fastest from program to program
    row: tuple[Dim, ...]
    tile: tuple[Dim, ...]  # a block's dimensions, the last fastest
    # For each large access, the dimensions that it walks, from the contiguous one. Stores come
    # first, since a short unaligned store costs more than such a load.
    walks: tuple[tuple[Dim, ...], ...]
    per_sample: int = 0  # if set, the grid's last dimension ends at this times a launch's `samples`

    def blocks(self, elements: int) -> dict[Dim, int]:
        """Sizes for a block of about that many elements: coalesced first, and then long."""
        sizes = {dim: dim.largest_block if dim.mode == "whole" else 1 for dim in self.tile}

        def programs() -> int:
            return math.prod(-(dim.extent // -sizes.get(dim, dim.step)) for dim in self.grid)

        def grow(walk: Sequence[Dim], span: int) -> bool:
            """Doubles its first dimension that has room, unless it already spans that much."""
            for dim in walk:
                size, span = 2 * sizes[dim], span // sizes[dim]
                if span < 2 or math.prod(sizes.values()) >= elements:
                    break
                is_scarce = dim.mode == "block" and programs() < 2 * ENOUGH_PROGRAMS
                is_wasteful = -(dim.extent // -size) * size > MOST_PADDING * dim.extent
                if size <= dim.largest_block and (
                    size <= COALESCED or not (is_scarce or is_wasteful)
                ):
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
    """How a stage walks memory. Its row is what its largest reduction or its scan runs over."""

    def __init__(self, stage: Stage) -> None:
        rows = [r.over for r in stage.reductions] + [scan.along.axes for scan in stage.scans]
        self.row = max(rows, key=lambda row: (row <= stage.axes, extent(row)), default=frozenset())
        if any(row != self.row and row & (self.row | stage.axes) for row in rows):
            raise Unsupported("its reductions run over overlapping rows")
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
        least = HEAVY_SHARE * max(weights.values())
        self._heavy = [index for index in self._accesses if weights[index] >= least]

    def order(self, axes: Collection[Axis], first: Index | None = None) -> list[Axis]:
        """Fastest first, in the largest access that has them."""

        def key(axis: Axis) -> tuple[float, list[float], Axis]:
            if axis not in self._strides:
                self._strides[axis] = [_distance(index, axis) for index in self._accesses]
            return _distance(first, axis) if first else 0, self._strides[axis], axis

        return sorted(axes, key=key)

    def _lead(self, index: Index) -> Axis | None:
        return next(iter(self.order(index.axes, index)), None)

    def runs(self, axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
        """Neighbours stay together where every index steps through them as through one axis."""
        runs: list[tuple[Axis, ...]] = []
        for axis in axes:
            last = runs[-1][-1] if runs else None
            if last and all(i.stride(axis) == i.stride(last) * last.extent for i in self._indices):
                runs[-1] += (axis,)
            else:
                runs.append((axis,))
        return runs

    def _prefix(self, axes: Sequence[Axis], length: int) -> tuple[Axis, ...]:
        taken: tuple[Axis, ...] = ()
        for run in self.runs(axes):
            taken += run if extent(taken) < length else ()
        return taken

    def rows(self, *, whole: bool) -> tuple[Dim, ...] | None:
        """The row held whole or in a loop, if it can be."""
        runs, leads = self.runs(self.order(self.row)), {self._lead(i) for i in self._heavy}
        short = [run for run in runs if run[0] in leads and extent(run) <= SHORT_RUN]
        apart = short[:1] if len(runs) > 1 else []
        rest = tuple(axis for run in runs if run not in apart for axis in run)
        dims = (*(Dim(run, "whole") for run in apart), Dim(rest, "whole" if whole else "loop"))
        if whole:
            return dims if math.prod(d.largest_block for d in dims) <= LONGEST_WHOLE_ROW else None
        return dims if extent(rest) >= SHORTEST_LOOPED_ROW else None

    def interleaved(self) -> list[Axis]:
        """The outer axes that lie between a row's elements in memory."""
        ordered = self.order(self._accesses[0].axes & (self.outer | self.row))
        last = max((ordered.index(axis) for axis in self.row if axis in ordered), default=0)
        return [axis for axis in ordered[:last] if axis in self.outer]

    def tilings(self, row: tuple[Dim, ...] = (), apart: Dim | None = None) -> list[Tiling]:
        """Best guess first. `apart` is an axis that must go to programs."""
        outer = self.outer - set(apart.axes if apart else ())
        found = [self.tiling(row, blocks, apart) for blocks in self._blocks(outer)]
        return list(dict.fromkeys(found))

    def _blocks(self, outer: frozenset[Axis]) -> Iterator[list[tuple[Axis, ...]]]:
        ordered = self.order(outer)
        crossing = [
            index
            for index in self._heavy
            if (lead := self._lead(index)) in outer and lead != ordered[0]
            if index.stride(ordered[0]) or not self.row
        ]
        if crossing:  # two large accesses are contiguous along different axes
            across = self.order(outer & crossing[0].axes, crossing[0])
            near = list(itertools.takewhile(lambda axis: axis != across[0], ordered))
            for length in RUN_LENGTHS:
                first = self._prefix(near, 4 * length)
                far = list(itertools.takewhile(lambda axis, a=first: axis not in a, across))  # type: ignore[misc]
                yield [first, self._prefix(far, 4 * length)]
            return
        if self.row:
            if between := [axis for axis in self.interleaved() if axis in outer]:
                yield [tuple(between)]
                if extent(between) > SHORT_RUN:
                    return
        else:
            for length in RUN_LENGTHS:
                first = self._prefix(ordered, length)
                yield [first, self._prefix(ordered[len(first) :], SHORT_RUN)]
        yield [tuple(ordered)]

    def tiling(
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
        walks = dict.fromkeys(self._walk(index, tile) for index in heavy)
        if sum(dim in {walk[0] for walk in walks if walk} for dim in dims) > 1:
            dims.sort(key=lambda dim: dim.extent)  # finish the short side while it is in cache
        programs = [Dim(run, "program") for run in self.runs(self.order(rest))]
        return Tiling((*dims, *given, *programs), row, tuple(tile), tuple(walks))

    def _walk(self, index: Index, tile: Sequence[Dim]) -> tuple[Dim, ...]:
        ordered = self.order(index.axes, index)
        return tuple(dict.fromkeys(dim for axis in ordered for dim in tile if axis in dim.axes))


def _distance(index: Index, axis: Axis) -> float:
    return abs(index.stride(axis)) or math.inf

"""Pools a convolution's whole images in two launches, with no atomics and in a fixed order.

Each tile reduces its own pixels, and stores one state for each of its channels. A small launch
then merges the states of all tiles, and does what follows the reduction.
"""

from collections.abc import Mapping, Sequence

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.ir import Layout, Stage, Store, Unsupported, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flatten
from kernelopt.engine.codegen.ir.operators import COMBINE, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Part, Reduce, Value, op
from kernelopt.engine.codegen.passes.fuse import remove_divisions
from kernelopt.engine.core.plan import View

PLACEHOLDER = "partial"  # starts the names of the states' buffers, until the tiles are chosen
MERGE_CONFIG = (2048, 8)


def check(stage: Stage, whole: Sequence[Reduce], taps: Sequence[Load]) -> None:
    """Raise `Unsupported` unless the result is needed only for sums and extremes of its images.

    Where it is stored too, or for a norm's moments, a tile's reduction costs more than it saves.
    """
    require(all(reduce.kind in COMBINE for reduce in whole), "it takes more than sums or extremes")
    after = values.toposort((store.value for store in stage.stores), into_reductions=False)
    nested = values.toposort(child for reduce in whole for child in reduce.children)
    is_last = set(whole).isdisjoint(nested) and set(taps).isdisjoint(after)
    is_alone = all(value in whole for value in after if isinstance(value, Reduce))
    require(is_last and is_alone, "the result is read again after its images are reduced")
    is_one_row = all(r.over == whole[0].over and r.axes == stage.axes for r in whole)
    require(is_one_row, "its reductions differ in their rows")


def split(
    stage: Stage,
    whole: Sequence[Reduce],
    result: View,
    axes: Sequence[Axis],
    places: Mapping[Axis, Index],
) -> tuple[Stage, Stage]:
    """Return a stage that stores a state for each image and channel, and one that merges those.

    `places` has the stage's axes in terms of the grid's `axes`.
    """
    image, channel, *pixels = axes
    stores: list[Store] = []
    merged: dict[Value, Value] = {}
    for reduce in whole:
        mask, element = values.rewrite(reduce.children, _keep, lambda at: at.substitute(places))
        piece = Reduce(reduce.kind, flatten(pixels).axes, mask, (element,))
        layout = flatten(axis for axis in (channel, image) if axis in piece.axes)
        pointer = f"{PLACEHOLDER}{len(stores)}"
        stores.append(Store(pointer, layout, Part(piece, 0)))
        at = layout.substitute(_find_plane(reduce, result, image, channel))
        merged[reduce] = Reduce(reduce.kind, reduce.over, TRUE, (Load(pointer, at, TRUE, "0.0"),))

    def drop_pixels(old: Value, new: Value) -> Value:
        if not isinstance(new, Reduce):
            return new
        over = new.over & new.arguments[0].axes
        require(extent(new.over - over) == extent(pixels), "its rows end within an image")
        return Reduce(new.kind, over, TRUE, new.arguments)

    return Stage(tuple(stores)), remove_divisions(stage.rewrite(merged.get)).rewrite(drop_pixels)


def _keep(old: Value, new: Value) -> Value:
    return new


def _find_plane(reduce: Reduce, result: View, *axes: Axis) -> dict[Axis, Index]:
    """Return the image and the channel that the reduction reads, in terms of its own axes."""
    loads = (it for it in values.toposort(reduce.children) if isinstance(it, Load))
    walk = next(Index(load.index.terms) for load in loads if load.pointer == result.buffer)
    own = walk.substitute(dict.fromkeys(walk.axes - reduce.axes - reduce.over, Index()))
    dims = zip(axes, result.stride, strict=False)
    return {axis: own // stride % axis.extent for axis, stride in dims if axis.extent > 1}


class Partials:
    """Partials are the scratch buffers in which each tile of one launch leaves its states."""

    def __init__(self, builder: PlanBuilder, pixels: Sequence[Axis], tiles: Sequence[Axis]) -> None:
        """`pixels` are the axes within a tile's side, and `tiles` number those of one image."""
        self._builder, self._pixels, self._tiles = builder, pixels, tiles
        self._buffers: dict[str, tuple[str, int]] = {}  # and the states that one tile has in it

    def store(self, store: Store) -> Store:
        """Return a store of a state as one of this tile's. The store's mask has its real pixels."""
        if not store.pointer.startswith(PLACEHOLDER):
            return store
        assert isinstance(store.value, Part)
        reduce, size = store.value.of, store.index.highest + 1
        mask = op(Operator.AND, reduce.mask, store.mask)
        piece = Reduce(reduce.kind, frozenset(self._pixels), mask, reduce.arguments)
        scratch = self._builder.add_scratch("float32", size * extent(self._tiles))
        self._buffers[store.pointer] = scratch, size
        index = store.index + flatten(self._tiles) * size
        return Store(scratch, index, Part(piece, 0))

    def merge(self, stage: Stage) -> None:
        """Add the launch that merges the states."""
        tile = Axis("tile", extent(self._tiles))

        def add_tiles(old: Value, new: Value) -> Value:
            if isinstance(new, Load) and new.pointer in self._buffers:
                scratch, size = self._buffers[new.pointer]
                return Load(scratch, new.index + tile.index * size, TRUE, "0.0")
            if isinstance(new, Reduce):
                return Reduce(new.kind, new.over | tile.axes, TRUE, new.arguments)
            return new

        stage = stage.rewrite(add_tiles)
        layout = Layout(stage)
        if not (row := layout.split_row(whole=True) or layout.split_row(whole=False)):
            raise Unsupported("its partial results suit neither a block nor a loop")
        self._builder.add_stage(stage, layout.list_tilings(row)[0], config=MERGE_CONFIG)

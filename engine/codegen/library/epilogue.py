"""Restates the launches after a library call over the axes of its result.

After a convolution they may reduce, in three ways. A window of pixels becomes a loop around the
tile's dots. A reduction over all channels runs in the tile's registers. One over a whole image
leaves a partial result for each tile, which a last launch merges (`partials`).
A plain matmul's result is like a convolution's without pixels, so only its columns can be reduced.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.codegen.ir import Stage, Store, Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index, apply_strides, extent
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Reduce, Value
from kernelopt.engine.codegen.library import partials
from kernelopt.engine.codegen.library.windows import find_dims, locate, roll_windows
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.activations import use_fast_math
from kernelopt.engine.codegen.passes.dynamic_sizes import BATCH_AXIS, find_batch
from kernelopt.engine.codegen.passes.fuse import remove_divisions
from kernelopt.engine.codegen.passes.unsplit import unsplit
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library, Region, View

MAX_WINDOW = 16  # that is unrolled
MAX_LOOPED_WINDOW = 256
MAX_REDUCED_CHANNELS = 128  # which one tile must hold
MAX_RECOMPUTED = 1.25  # where pooling windows overlap
CHANNELS = 1  # a convolution's dimension for them. Its pixels follow.

Tap = tuple[Index, ...]  # constants, or the axes of a reduction over a window


@dataclass(frozen=True)
class Epilogue:
    """An epilogue is what is stored for each point of a grid over the call's result.

    At a point, the stage loads the result at `step * axis + tap` on every axis, for each tap.
    """

    stage: Stage
    axes: tuple[Axis, ...]
    steps: tuple[int, ...]
    taps: dict[Value, Tap]
    merge: Stage | None = None  # of the partial results that the stage stores

    @property
    def pools(self) -> bool:
        is_looped = any(at.terms for tap in self.taps.values() for at in tap)
        return is_looped or len(self.taps) > 1 or set(self.steps) != {1}

    @property
    def is_pointwise(self) -> bool:
        return self.stage.is_pointwise and not self.pools

    @property
    def reduces_channels(self) -> bool:
        return any(self.axes[CHANNELS] in reduce.over for reduce in self.stage.reductions)

    @property
    def kind(self) -> str:
        if self.merge or self.reduces_channels:
            return "reduction"
        return "pooling" if self.pools else "pointwise"

    @property
    def held_tiles(self) -> int:
        """Return how many tiles are in registers at once: the taps, and the loops' states."""
        loops = (reduce for reduce in self.stage.reductions if reduce.over.isdisjoint(self.axes))
        return len(self.taps) + sum(len(reduce.parts) for reduce in loops)

    @property
    def min_channels(self) -> int:
        """Return how many channels one tile must have."""
        return self.axes[CHANNELS].extent if self.reduces_channels else 1

    @property
    def stores_channels_last(self) -> bool:
        """Return whether a whole tile is stored so. With none to store, that layout is free."""
        whole = (s.index for s in self.stage.stores if extent(s.index.axes) >= extent(self.axes))
        return all(abs(at.stride(self.axes[CHANNELS])) == 1 for at in itertools.islice(whole, 1))


def make_axes(shape: Sequence[int], *, has_batch: bool = False) -> tuple[Axis, ...]:
    """Return an axis for each dimension. With a batch, each launch says where the first ends."""
    first, *others = (Axis(f"dim{at}", size) for at, size in enumerate(shape))
    return (replace(first, name=BATCH_AXIS) if has_batch else first, *others)


def make_plain_epilogue(result: View, *, has_batch: bool) -> Epilogue:
    axes = make_axes(result.shape, has_batch=has_batch)
    load = Load(result.buffer, apply_strides(axes, result.stride), TRUE, "0.0")
    stage = Stage((Store(result.buffer, load.index, load),))
    return Epilogue(stage, axes, (1,) * len(axes), {load: (Index(),) * len(axes)})


def solve(index: Index, axes: Sequence[Axis], strides: Sequence[int]) -> dict[Axis, Index]:
    """Return the index's own axes in terms of the given ones, if both walk the same places."""
    wanted = apply_strides(axes, strides)
    solved = index.solve(wanted) if index.is_one_to_one else {}
    is_within = all(value.highest < axis.extent for axis, value in solved.items())
    if not is_within or extent(solved) != extent(axes) or index.substitute(solved) != wanted:
        raise Unsupported("a launch does not walk the call's tensor element by element")
    return solved


def find_loads(region: Region, stage: Stage, view: View) -> list[Load]:
    """Return the stage's loads through any pointer into the view's buffer."""
    buffer = region.get_buffer(view.buffer)
    return [load for load in stage.loads if region.get_buffer(load.pointer) is buffer]


def read_epilogue(region: Region, call: Library, stage: Stage) -> Epilogue:
    """Return the epilogue that does what the fused stage does, or raise `Unsupported`."""
    result = call.result
    stage = _prepare(region, call, stage)
    loads = _find_taps(region, stage, result)
    looped, across, whole = _sort_reductions(stage, result)
    in_loops = frozenset().union(*(reduce.over for reduce in looped))
    walks = {load: _drop_axes(Index(load.index.terms), in_loops) for load in loads}
    axes, steps = _find_grid(result, walks, has_batch=bool(find_batch(region)))
    strides = [step * stride for step, stride in zip(steps, result.stride, strict=True)]
    places = _solve_all(walks.values(), axes, strides)
    merge, rows = None, {walk.axes for walk in walks.values()}
    rows |= {row - reduce.over for row in rows for reduce in across}
    for reduce in across:
        is_apart = all(axes[CHANNELS] not in places.get(a, Index()).axes for a in reduce.axes)
        require(
            is_apart and axes[CHANNELS].extent == extent(reduce.over), "it reduces a few channels"
        )
    if whole:
        require(not region.smaller, "partial results are laid out for one batch only")
        require(all(r.axes | r.over in rows for r in whole), "it reduces more than the result")
        require(not region.get_buffer(result.buffer).is_output, "the whole result is needed too")
        partials.check(stage, whole, loads)
        stage, merge = partials.split(stage, whole, result, axes, places)
    elif all(store.index.axes in rows for store in stage.stores):
        stage = stage.substitute(places)
    else:
        raise Unsupported("it does not store one value for each that it loads")
    grid = apply_strides(axes, strides)
    taps = {x: locate(x.index - grid, result) for x in find_loads(region, stage, result)}
    computed = sum(extent({a for at in tap for a in at.axes}) for tap in taps.values())
    is_few = computed * extent(axes) <= MAX_RECOMPUTED * math.prod(result.shape)
    require(is_few and len(taps) <= MAX_WINDOW, "its windows overlap, or are too large")
    return _keep_result(region, result, Epilogue(stage, axes, steps, dict(taps.items()), merge))


def _prepare(region: Region, call: Library, stage: Stage) -> Stage:
    """Return the stage with whole reductions, of which the short ones are unrolled or rolled."""
    stage, result = remove_divisions(unsplit(stage, MAX_WINDOW)), call.result
    is_convolution = library_calls.get_name(call) == "convolution"
    is_dense = call.keywords["groups"] == 1 if is_convolution else len(result.shape) == 2
    short = rewrites.find_unrollable(stage.reductions, MAX_WINDOW)
    kept = [r for r in short if is_dense and find_dims(r, r.over, result) == {CHANNELS}]
    stage = rewrites.unroll(stage, [reduce for reduce in short if reduce not in kept])
    require(not stage.scans and (is_dense or stage.is_pointwise), "a reduction follows the call")
    stage = use_fast_math(stage, region.buffers)
    return roll_windows(stage, result) if is_convolution else stage


def _find_taps(region: Region, stage: Stage, result: View) -> list[Load]:
    """Return the loads of the result."""
    loads = find_loads(region, stage, result)
    is_plain = all(load.is_plain and load.pointer == result.buffer for load in loads)
    require(loads and is_plain, "the result is not read in plain windows")
    for store, load in itertools.product(stage.stores, set(stage.loads) - set(loads)):
        is_in_step = load.index == store.index and not isinstance(load, Gather)
        require(load.pointer != store.pointer or is_in_step, "it would overwrite an unread input")
    return loads


def _sort_reductions(stage: Stage, result: View) -> tuple[list[Reduce], list[Reduce], list[Reduce]]:
    """Return the reductions over a window, over the channels, and over whole images."""
    looped, across, whole = list[Reduce](), list[Reduce](), list[Reduce]()
    pixels = set(range(CHANNELS + 1, len(result.shape)))
    for reduce in stage.reductions:
        over, kept = (find_dims(reduce, axes, result) for axes in (reduce.over, reduce.axes))
        require(over and not reduce.merges, "a reduction does not run over the result")
        if over == {CHANNELS}:
            require(extent(reduce.over) <= MAX_REDUCED_CHANNELS, "no tile holds all its channels")
            across.append(reduce)
        elif over <= pixels and kept & pixels:
            require(extent(reduce.over) <= MAX_LOOPED_WINDOW, "its window is too large")
            looped.append(reduce)
        else:
            require(over & pixels and not kept & pixels, "it reduces a part of each image")
            whole.append(reduce)
    return looped, across, whole


def _drop_axes(index: Index, axes: frozenset[Axis]) -> Index:
    return index.substitute(dict.fromkeys(axes, Index()))


def _find_grid(
    result: View, walks: dict[Load, Index], *, has_batch: bool
) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """Return the axes of the points at which the windows begin, and their steps."""
    taps = [locate(load.index - walk, result) for load, walk in walks.items()]
    reach = [max(at.highest for at in column) for column in zip(*taps, strict=True)]
    walk = next(iter(walks.values()))
    steps = tuple(_find_step(walk, *dim) for dim in zip(result.shape, result.stride, strict=True))
    dims = zip(result.shape, reach, steps, strict=True)
    shape = [(size - 1 - farthest) // step + 1 for size, farthest, step in dims]
    return make_axes(shape, has_batch=has_batch), steps


def _find_step(walk: Index, size: int, stride: int) -> int:
    """Return the smallest step that the index takes along a dimension."""
    steps = [by // stride for _, by in walk.terms if stride <= by < stride * size]
    spans = any(by < stride < by * (atom.highest + 1) for atom, by in walk.terms)
    return 1 if spans else min(steps, default=1)


def _solve_all(
    walks: Iterable[Index], axes: Sequence[Axis], strides: Sequence[int]
) -> dict[Axis, Index]:
    """Solve every walk. A softmax has two, which differ in their axis for the channels."""
    places: dict[Axis, Index] = {}
    for walk in dict.fromkeys(walks):
        for axis, place in solve(walk, axes, strides).items():
            require(places.setdefault(axis, place) == place, "it reads the result in two orders")
    return places


def _keep_result(region: Region, result: View, epilogue: Epilogue) -> Epilogue:
    """Store the call's own result too if later code needs it, as a backward pass does."""
    stores = epilogue.stage.stores
    if not region.get_buffer(result.buffer).is_output:
        return epilogue
    if epilogue.pools or extent(epilogue.axes) != math.prod(result.shape):
        raise Unsupported("the whole result is needed too")
    if any(store.pointer == result.buffer for store in stores):
        return epilogue
    [load] = epilogue.taps
    kept = Store(result.buffer, apply_strides(epilogue.axes, result.stride), load)
    return replace(epilogue, stage=Stage((*stores, kept)))

"""Makes a recorded call's arguments again for another number of rows.

Which arguments go with the row count is only guessed here. Each guess is tried on the user's own
function, and a wrong one shows as an exception or as a stray read of poisoned memory.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core.recording import Resizing, RowAxes
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.recording.store import Saved, View
from kernelopt.engine.worker.system import memory

INDEX_TYPES = (torch.int32, torch.int64)
MAX_GUESSES = 16  # for each choice of the axes that count rows


def guess(saved: Saved, arguments: Arguments) -> Iterator[Resizing]:
    """Yield the ways in which the call may depend on a row count, the likeliest first."""
    views = {at: view for at, view in enumerate(saved.views) if not view.is_parameter}
    shaped = [at for at, view in views.items() if view.layout[1]]
    if (first := min(shaped, key=lambda at: len(views[at].layout[1]) < 2, default=None)) is None:
        return
    shape = views[first].layout[1]
    leading = len(shape) - (len(shape) > 1 and views[first].dtype not in INDEX_TYPES)
    # All of [batch, sequence] may count as rows, or else one of them alone.
    alone = sorted(range(leading if leading > 1 else 0), key=lambda axis: -shape[axis])
    integers, saved = _list_integers(arguments), _trim(saved)
    for start, stop in ((0, leading), *((axis, axis + 1) for axis in alone)):
        if (rows := math.prod(shape[start:stop])) < 2:
            continue
        counts = {rows, math.prod(shape[:stop])}
        others = (_find_axes(at, v, counts, stop - start == 1 < leading) for at, v in views.items())
        found = [(first, start, stop), *(it for it in others if it and it[0] != first)]
        for each in itertools.islice(_vary(saved.views, found, integers, rows), MAX_GUESSES):
            if _find_row_bytes(saved, each) is not None:
                yield each


def _trim(saved: Saved) -> Saved:
    """Cut each storage down to its only tensor, which may be the first rows of a larger buffer."""
    trimmed, users = copy.copy(saved), Counter(view.storage for view in saved.views)
    trimmed.views, trimmed.storages = list(saved.views), list(saved.storages)
    for at, view in enumerate(saved.views):
        tensor, start = saved.tensor(view), view.layout[0] * view.dtype.itemsize
        if (
            users[view.storage] == 1
            and tensor.is_contiguous()
            and tensor.numel()
            and not start % 16
        ):
            trimmed.storages[view.storage] = tensor.untyped_storage()[start : start + tensor.nbytes]
            trimmed.views[at] = replace(view, layout=(0, *view.layout[1:]))
    return trimmed


def _list_integers(arguments: Arguments) -> list[int]:
    found = []

    def note(value: int) -> int:
        found.append(value)
        return value

    _map_sizes([arguments.args, arguments.kwargs], {}, note)
    return found


def _find_axes(at: int, view: View, counts: set[int], may_be_inner: bool) -> RowAxes | None:
    shape = view.layout[1]
    inner = [(axis, axis + 1) for axis in range(len(shape))] if may_be_inner else []
    leading = [(0, stop) for stop in range(1, 2 if may_be_inner else len(shape) + 1)]
    fitting = (span for span in (*leading, *inner) if math.prod(shape[slice(*span)]) in counts)
    return next(((at, *span) for span in fitting), None)


def _vary(
    views: Sequence[View], found: Sequence[RowAxes], integers: Sequence[int], rows: int
) -> Iterator[Resizing]:
    """Yield the likeliest choice among what matches the row count, and then its neighbors.

    With 4096 rows of 4096 columns, a vector or an integer of that size may go with either.
    """
    sizes, widths = {rows}, set[int]()
    for at, start, stop in found:
        _, shape, strides = views[at].layout
        sizes |= {math.prod(shape[:stop]), math.prod(shape), *strides[:start]}
        widths.update(shape[stop:])
    is_square = rows in widths
    matching = [at for at, value in enumerate(integers) if value in sizes and not value % rows]
    vectors = [it for it in found[1:] if len(views[it[0]].layout[1]) == 1]
    doubtful = [*vectors, *(at for at in matching if integers[at] == rows)] if is_square else []
    likeliest = {*found, *matching} - {*doubtful}
    subsets = (itertools.combinations(doubtful, count) for count in range(len(doubtful) + 1))
    others = [it for it in (*matching, *found[1:]) if it in likeliest]
    for flipped in itertools.chain(*subsets, zip(others)):
        chosen = likeliest ^ {*flipped}
        axes = tuple(it for it in found if it in chosen)
        yield Resizing(rows, rows, axes, tuple(at for at in matching if at in chosen))


def _find_row_bytes(saved: Saved, resizing: Resizing) -> dict[int, int] | None:
    """Return the distance between rows in each storage, or None if one has no whole rows."""
    strides = dict.fromkeys(range(len(saved.views)), 0)
    for at, start, stop in resizing.axes:
        offset, shape, steps = saved.views[at].layout
        axes = [(shape[axis], steps[axis]) for axis in range(start, stop) if shape[axis] > 1]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
            return None
        stride = strides[at] = axes[-1][1]
        if stride and offset % (stride * resizing.recorded) >= stride:
            return None
    found: dict[int, int] = {}
    for at, view in enumerate(saved.views):
        nbytes = strides[at] * view.dtype.itemsize
        has_rest = nbytes and saved.storages[view.storage].nbytes() % (nbytes * resizing.recorded)
        if has_rest or found.setdefault(view.storage, nbytes) != nbytes:
            return None
    return found


def resize_tensors(saved: Saved, resizing: Resizing) -> Saved:
    saved, resized = _trim(saved), _trim(saved)
    row_bytes = _find_row_bytes(saved, resizing)
    assert row_bytes is not None
    for at, start, stop in resizing.axes:
        view = saved.views[at]
        stride = row_bytes[view.storage] // view.dtype.itemsize
        resized.views[at] = _resize_view(view, start, stop, stride, resizing)
    most = max(math.prod(saved.views[at].layout[1][:stop]) for at, _, stop in resizing.axes)
    for storage, dtype in {view.storage: view.dtype for view in saved.views}.items():
        data = memory.flat(saved.storages[storage], dtype)
        if row_bytes[storage]:
            rows = data.view(-1, resizing.recorded, row_bytes[storage] // dtype.itemsize)
            data = _repeat_rows(rows, resizing.rows)
        if dtype in INDEX_TYPES and data.numel():
            data = _rescale_indices(data, most, resizing)
        resized.storages[storage] = data.untyped_storage()
    return resized


def _resize_view(view: View, start: int, stop: int, stride: int, resizing: Resizing) -> View:
    offset, shape, strides = view.layout
    block, count = stride * resizing.recorded, resizing.scale(math.prod(shape[start:stop]))

    def stretch(distance: int) -> int:
        return resizing.scale(distance - distance % block) + distance % block if block else distance

    sizes = [*[1] * (stop - start - 1), count]
    if len(sizes) > 1 and count % 2 == 0:  # this shows what depends on more than their product
        sizes[0], sizes[-1] = 2, count // 2
    steps = [stride * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    strides = (*map(stretch, strides[:start]), *steps, *map(stretch, strides[stop:]))
    return replace(view, layout=(stretch(offset), (*shape[:start], *sizes, *shape[stop:]), strides))


def _repeat_rows(data: Tensor, rows: int) -> Tensor:
    recorded = data.shape[1]
    if data.dtype in INDEX_TYPES:  # sorted ones stay sorted
        return data[:, torch.arange(rows, device=data.device) * recorded // rows].contiguous()
    return torch.cat([data[:, : rows - done] for done in range(0, rows, recorded)], 1)


def _rescale_indices(data: Tensor, most: int, resizing: Resizing) -> Tensor:
    """Keep what may be row numbers or offsets in range. A smaller label is still a valid one."""
    top, is_sorted = int(data.max()), bool((data.flatten().diff() >= 0).all())
    is_offsets = is_sorted and top in (resizing.recorded, most)
    if not is_offsets and not (1 < top <= most and resizing.rows < resizing.recorded):
        return data
    scaled = data.long() * resizing.rows // resizing.recorded
    return torch.where(data > 0, scaled.to(data.dtype), data)


def resize_integers(
    arguments: Arguments, recorded: Saved, resized: Saved, resizing: Resizing
) -> Arguments:
    shapes = {recorded.views[at].layout[1]: resized.views[at].layout[1] for at, *_ in resizing.axes}
    positions = itertools.count()
    args, kwargs = _map_sizes(
        [arguments.args, arguments.kwargs],
        shapes,
        lambda value: resizing.scale(value) if next(positions) in resizing.integers else value,
    )
    return replace(arguments, args=args, kwargs=kwargs)


def _map_sizes(value: Any, shapes: dict[Any, Any], change: Callable[[int], int]) -> Any:
    """Change each integer in a value, and replace the tuples that are among `shapes`."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        items = [_map_sizes(item, shapes, change) for item in value]
        return kind(shapes.get(tuple(value), items) if {*map(type, value)} == {int} else items)
    if kind is dict:
        return {key: _map_sizes(item, shapes, change) for key, item in value.items()}
    if kind is store.Context:
        vars(value).update(_map_sizes(vars(value), shapes, change))
    return change(value) if kind is int else value

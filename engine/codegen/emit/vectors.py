"""Emits vector loads and stores for neighbors in memory that one lane uses, as a window does.

Triton widens an access only along a block's dimension, so each vector gets a dimension of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelopt.engine.codegen.emit.code import Scope
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir import Dim, Stage, Store, Tiling
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Value
from kernelopt.engine.core.plan import Region, itemsize

VECTOR_BYTES = 16

Vector = tuple[Load, ...]


def find_vectors(stage: Stage, max_width: int) -> dict[Load, Vector]:
    """Map each load to its aligned vector, if the stage needs all of that vector's parts."""
    loose = {load for load in stage.loads if load.index.terms and not isinstance(load, Gather)}
    found: dict[Load, Vector] = {}
    for width in (max_width >> halvings for halvings in range(max_width.bit_length() - 1)):
        for first in [load for load in loose if not (load.index % width).highest]:
            places = (first.index + at for at in range(width))
            parts = tuple(Load(first.pointer, at, first.mask, first.other) for at in places)
            if loose.issuperset(parts):
                found |= dict.fromkeys(parts, parts)
                loose.difference_update(parts)
    return found


def count_accesses(stage: Stage, max_width: int, along: Axis) -> int:
    """Count the loads that move along the axis, with each vector as one."""
    packed = find_vectors(stage, max_width)
    return len({packed.get(load, load) for load in stage.loads if along in load.axes})


class VectorEmitter(Emitter):
    rolls_folds = False  # a vector's parts belong to different terms

    def __init__(self, stage: Stage, tiling: Tiling, max_width: int) -> None:
        super().__init__(stage, tiling)
        self._vectors = find_vectors(stage, max_width)

    def write_value(self, value: Value, scope: Scope) -> str:
        if not isinstance(value, Load) or not (parts := self._vectors.get(value)):
            return super().write_value(value, scope)
        vector, halves = self._load_vector(parts[0], len(parts), scope), len(parts).bit_length() - 1
        shape = f"{self.write_shape(value.axes).removesuffix(']')}{', 2' * halves}]"
        names = self._split(f"tl.reshape({vector}, {shape})", len(parts), scope)
        scope.names |= dict(zip(parts, names, strict=True))
        return scope.names[value]

    def _load_vector(self, first: Load, width: int, scope: Scope) -> str:
        match self.tiling.tile[-1]:
            case Dim(axes=(axis,), mode="whole") if (axis, width) in first.index.terms:
                rest = first.index - axis.index * width
                if axis not in rest.axes | first.mask.axes:
                    index = rest + self._flatten_vectors(axis, width).index
                    row = Load(first.pointer, index, first.mask, first.other)
                    return self.emit(row, scope)
        address = self._write_vector_address(first.pointer, first.index, width, scope)
        mask = self.add_lane_masks(first.mask, first.address_axes)
        masking = "" if mask is TRUE else f", {self._write_vector_mask(mask, scope)}, {first.other}"
        return self.code.assign(scope, "v", f"tl.load({address}{masking})")

    def _flatten_vectors(self, axis: Axis, width: int) -> Axis:
        """Lay the vectors end to end. Of three dimensions, Triton 3.6 walks the wrong one first."""
        row = Axis(f"{axis.name}x{width}", axis.extent * width)
        if row not in self.lanes:
            dim = Dim((row,), "whole")
            self.enter(self.top, dim, "w", "", str(dim.max_block), self.lanes[axis].position)
        return row

    def _split(self, vector: str, width: int, scope: Scope) -> list[str]:
        if width == 1:
            return [vector]
        even, odd = self.code.make_name("v"), self.code.make_name("v")
        scope.lines.append(f"{even}, {odd} = tl.split({vector})")
        halves = (self._split(half, width // 2, scope) for half in (even, odd))
        return [name for pair in zip(*halves, strict=True) for name in pair]

    def emit_stores(self, stores: Sequence[Store], scope: Scope) -> None:
        for first, *others in _group_adjacent(stores):
            if not others:
                super().emit_stores([first], scope)
                continue
            shape, width = self.write_shape(first.index.axes), 1 + len(others)
            names = [self.emit(store.value, scope) for store in (first, *others)]
            vector = _write_join([f"tl.broadcast_to({name}, {shape})" for name in names])
            vector = f"tl.reshape({vector}, {shape.removesuffix(']')}, {width}])"
            address = self._write_vector_address(first.pointer, first.index, width, scope)
            mask = self.add_lane_masks(first.mask, first.index.axes)
            masking = "" if mask is TRUE else f", {self._write_vector_mask(mask, scope)}"
            scope.lines.append(f"tl.store({address}, {vector}{masking})")

    def _write_vector_address(self, pointer: str, index: Index, width: int, scope: Scope) -> str:
        address = self.write_address(pointer, index, scope, as_block=True)
        return f"tl.expand_dims({address}, -1) + tl.arange(0, {width})"

    def _write_vector_mask(self, mask: Value, scope: Scope) -> str:
        return f"tl.expand_dims({self.emit(mask, scope)}, -1)"


def _group_adjacent(stores: Sequence[Store]) -> Iterator[Sequence[Store]]:
    """Group the stores that fill the step from one lane to the next. Any other comes alone."""
    alike = defaultdict(list)
    for store in sorted(stores, key=lambda store: store.index.constant):
        alike[store.pointer, store.index.terms, store.mask].append(store)
    for (_, terms, _), group in alike.items():
        step = terms[0][1] if terms else 1
        while group:
            run = group[:step] if step > 0 and step.bit_count() == 1 else []
            places = [store.index.constant for store in run]
            is_full = len(run) == step and all(b == a + 1 for a, b in itertools.pairwise(places))
            yield run if is_full else group[:1]
            group = group[step if is_full else 1 :]


def _write_join(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"tl.join({_write_join(names[::2])}, {_write_join(names[1::2])})"


def choose_vector_width(region: Region, stage: Stage) -> int:
    """Return how many of the largest input's elements one instruction can load."""
    largest = max(stage.loads, key=lambda load: extent(load.axes))
    return VECTOR_BYTES // max(2, itemsize(region.get_buffer(largest.pointer).dtype))

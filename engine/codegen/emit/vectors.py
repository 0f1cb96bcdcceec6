"""Neighbours in memory that one lane uses apart, as a window does, moved as one vector.

Triton widens an access only along a block's dimension, so each vector gets a dimension of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelopt.engine.codegen.emit.code import Scope
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.tiling import Dim, Tiling
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Stage, Store, Value
from kernelopt.engine.core.plan import Region, itemsize

VECTOR_BYTES = 16

Vector = tuple[Load, ...]


def vectors(stage: Stage, widest: int) -> dict[Load, Vector]:
    """For each load that is a part of an aligned vector, all of whose parts the stage needs."""
    loose = {load for load in stage.loads if load.index.terms and not isinstance(load, Gather)}
    found: dict[Load, Vector] = {}
    for width in (widest >> halvings for halvings in range(widest.bit_length() - 1)):
        for first in [load for load in loose if not (load.index % width).highest]:
            places = (first.index + at for at in range(width))
            parts = tuple(Load(first.pointer, at, first.mask, first.other) for at in places)
            if loose.issuperset(parts):
                found |= dict.fromkeys(parts, parts)
                loose.difference_update(parts)
    return found


def accesses(stage: Stage, widest: int, along: Axis) -> int:
    """How many loads move along the axis, with each vector as one."""
    packed = vectors(stage, widest)
    return len({packed.get(load, load) for load in stage.loads if along in load.axes})


class VectorEmitter(Emitter):
    def __init__(self, stage: Stage, tiling: Tiling, widest: int) -> None:
        super().__init__(stage, tiling)
        self._vectors = vectors(stage, widest)

    def text(self, value: Value, scope: Scope) -> str:
        if not isinstance(value, Load) or not (parts := self._vectors.get(value)):
            return super().text(value, scope)
        vector, halves = self._vector(parts[0], len(parts), scope), len(parts).bit_length() - 1
        shape = f"{self.shape(value.axes).removesuffix(']')}{', 2' * halves}]"
        names = self._split(f"tl.reshape({vector}, {shape})", len(parts), scope)
        scope.names |= dict(zip(parts, names, strict=True))
        return scope.names[value]

    def _vector(self, first: Load, width: int, scope: Scope) -> str:
        match self.tiling.tile[-1]:
            case Dim(axes=(axis,), mode="whole") if (axis, width) in first.index.terms:
                rest = first.index - axis.index * width
                if axis not in rest.axes | first.mask.axes:
                    index = rest + self._whole_row(axis, width).index
                    row = Load(first.pointer, index, first.mask, first.other)
                    return self.value(row, scope)
        address = self._widened(first.pointer, first.index, width, scope)
        mask = self.masked(first.mask, first.address_axes)
        masking = "" if mask is TRUE else f", {self._mask(mask, scope)}, {first.other}"
        return self.code.assign(scope, "v", f"tl.load({address}{masking})")

    def _whole_row(self, axis: Axis, width: int) -> Axis:
        """Its vectors end to end. With three dimensions, Triton 3.6 walks the wrong one first."""
        row = Axis(f"{axis.name}x{width}", axis.extent * width)
        if row not in self.lanes:
            dim = Dim((row,), "whole")
            self.enter(self.top, dim, "w", "", str(dim.largest_block), self.lanes[axis].position)
        return row

    def _split(self, vector: str, width: int, scope: Scope) -> list[str]:
        if width == 1:
            return [vector]
        even, odd = self.code.fresh("v"), self.code.fresh("v")
        scope.lines.append(f"{even}, {odd} = tl.split({vector})")
        halves = (self._split(half, width // 2, scope) for half in (even, odd))
        return [name for pair in zip(*halves, strict=True) for name in pair]

    def store(self, stores: Sequence[Store], scope: Scope) -> None:
        for first, *others in _adjacent(stores):
            if not others:
                super().store([first], scope)
                continue
            shape, width = self.shape(first.index.axes), 1 + len(others)
            names = [self.value(store.value, scope) for store in (first, *others)]
            vector = _joined([f"tl.broadcast_to({name}, {shape})" for name in names])
            vector = f"tl.reshape({vector}, {shape.removesuffix(']')}, {width}])"
            address = self._widened(first.pointer, first.index, width, scope)
            mask = self.masked(first.mask, first.index.axes)
            masking = "" if mask is TRUE else f", {self._mask(mask, scope)}"
            scope.lines.append(f"tl.store({address}, {vector}{masking})")

    def _widened(self, pointer: str, index: Index, width: int, scope: Scope) -> str:
        address = self.address(pointer, index, scope, as_block=True)
        return f"tl.expand_dims({address}, -1) + tl.arange(0, {width})"

    def _mask(self, mask: Value, scope: Scope) -> str:
        return f"tl.expand_dims({self.value(mask, scope)}, -1)"


def _adjacent(stores: Sequence[Store]) -> Iterator[Sequence[Store]]:
    """In runs that fill the step from one lane to the next. Any other store comes alone."""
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


def _joined(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"tl.join({_joined(names[::2])}, {_joined(names[1::2])})"


def widest_load(region: Region, stage: Stage) -> int:
    """How many of its largest input's elements one instruction can load."""
    largest = max(stage.loads, key=lambda load: extent(load.axes))
    return VECTOR_BYTES // max(2, itemsize(region.get_buffer(largest.pointer).dtype))

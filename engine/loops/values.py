"""What kernels compute, element by element. Equal values are the same object."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kernelopt.engine.loops.index import Axis, Index

Reduction = Literal["sum", "max", "min", "moments", "softmax", "argmax", "argmin"]
Reindex = Callable[[Index], Index]

# A reduction's state over no elements.
IDENTITY: dict[Reduction, tuple[str, ...]] = {
    "sum": ("0.0",),
    "max": ('float("-inf")',),
    "min": ('float("inf")',),
    "moments": ("0.0", "0.0", "0.0"),  # mean, sum of squared deviations, count
    "softmax": ('float("-inf")', "0.0"),  # maximum, sum of exp(v - maximum)
    "argmax": ('float("-inf")', 'float("inf")'),  # the value, and its index as a float
    "argmin": ('float("inf")', 'float("inf")'),
}

MAXIMUM = "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"
MINIMUM = "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"
COMBINE: dict[Reduction, str] = {"sum": "{0} + {1}", "max": MAXIMUM, "min": MINIMUM}


class Unsupported(Exception):
    """These kernels cannot be restated, and are left to the other proposers."""


_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        return _interned.setdefault((cls, *fields), super().__call__(*fields))


class Value(metaclass=_Interning):
    @property
    def children(self) -> tuple["Value", ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """Those that it varies along."""
        return self._axes(frozenset().union(*(child.axes for child in self.children)))

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return of_children

    def rebuilt(self, children: Sequence["Value"], reindex: Reindex) -> "Value":
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Op(Value):
    """Elementwise Triton code, with `{0}` for its first argument."""

    template: str
    arguments: tuple[Value, ...]

    @property
    def children(self) -> tuple[Value, ...]:
        return self.arguments

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return op(self.template, *children)


@dataclass(frozen=True, eq=False)
class Position(Value):
    """An index used as a number."""

    index: Index
    dtype: str

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return self.index.axes

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Position(reindex(self.index), self.dtype)


@dataclass(frozen=True, eq=False)
class NotNegative(Value):
    index: Index

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return self.index.axes

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return not_negative(reindex(self.index))


@dataclass(frozen=True, eq=False)
class Load(Value):
    pointer: str
    index: Index
    mask: Value
    other: str  # what it gives where the mask is false

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.mask,)

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return of_children | self.index.axes

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Load(self.pointer, reindex(self.index), children[0], self.other)


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """In fp32, over the points where the mask holds. `Part` reads the result."""

    kind: Reduction
    over: frozenset[Axis]
    mask: Value
    arguments: tuple[Value, ...]  # one element, or a whole state to merge

    @property
    def merges(self) -> bool:
        """Whether its arguments are a state, of a kind in which that is more than an element."""
        return self.kind in ("moments", "softmax") and len(self.arguments) > 1

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.mask, *self.arguments)

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return of_children - self.over

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        over = frozenset().union(*(reindex(axis.index).axes for axis in self.over))
        return Reduce(self.kind, over, children[0], tuple(children[1:]))


@dataclass(frozen=True, eq=False)
class Part(Value):
    """One number of a reduction's state."""

    of: Reduce
    slot: int

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.of,)

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Part(children[0], self.slot)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Scan(Value):
    """The running sum or product along an axis, at one position."""

    operator: Literal["+", "*"]
    along: Axis
    argument: Value
    at: Index

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.argument,)

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return of_children - {self.along} | self.at.axes

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        if reindex(self.along.index) != self.along.index:
            raise Unsupported("a scan's axis cannot change")
        return Scan(self.operator, self.along, children[0], reindex(self.at))


@dataclass(frozen=True, eq=False)
class Variable(Value):
    """Something that the kernel being written already holds, such as an accumulator."""

    name: str
    varies: frozenset[Axis]

    def _axes(self, of_children: frozenset[Axis]) -> frozenset[Axis]:
        return self.varies

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return self


TRUE: Value = Op("tl.full([], True, tl.int1)", ())
FALSE = Op("tl.full([], False, tl.int1)", ())
AND = "{0} & {1}"
WHERE = "tl.where({0}, {1}, {2})"


def op(template: str, *arguments: Value) -> Value:
    """With what is known about conditions folded in."""
    if template == AND:
        left, right = arguments
        for one, other in ((left, right), (right, left)):
            if one is TRUE or other is FALSE or one is other:
                return other
    if template == WHERE and arguments[0] is TRUE:
        return arguments[1]
    return Op(template, arguments)


def number(value: float | str) -> Value:
    return Op(f"tl.full([], {value}, tl.float32)", ())


def not_negative(index: Index) -> Value:
    return TRUE if index.lowest >= 0 else FALSE if index.highest < 0 else NotNegative(index)


def ordered(roots: Iterable[Value]) -> list[Value]:
    """Every value that the roots need, each after its children."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed([*roots])]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            stack += [(value, True), *((child, False) for child in reversed(value.children))]
    return list(done)


def rewritten(
    roots: Sequence[Value],
    change: Callable[[Value, Value], Value] = lambda old, new: new,
    reindex: Reindex = lambda index: index,
) -> list[Value]:
    """Bottom up. `change` gets each value as it was, and with its children and indices changed."""
    new: dict[Value, Value] = {}
    for old in ordered(roots):
        new[old] = change(old, old.rebuilt([new[child] for child in old.children], reindex))
    return [new[root] for root in roots]


def moved(roots: Sequence[Value], reindex: Reindex, valid: Value = TRUE) -> list[Value]:
    """The values at other indices, which mean something only where `valid` holds."""

    def within_bounds(old: Value, new: Value) -> Value:
        if isinstance(old, Load) and isinstance(new, Load):
            strays = new.index.lowest < old.index.lowest or new.index.highest > old.index.highest
            if strays or old.mask is not TRUE:
                return Load(new.pointer, new.index, op(AND, new.mask, valid), new.other)
        return new

    return rewritten(roots, within_bounds, reindex)


@dataclass(frozen=True)
class Store:
    pointer: str
    index: Index
    value: Value
    mask: Value = TRUE


@dataclass(frozen=True)
class Stage:
    """What one launch does. Every load comes before every store."""

    stores: tuple[Store, ...]

    @cached_property
    def values(self) -> list[Value]:
        return ordered(store.value for store in self.stores)

    @property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @property
    def reductions(self) -> list[Reduce]:
        return [value for value in self.values if isinstance(value, Reduce)]

    @property
    def scans(self) -> list[Scan]:
        return [value for value in self.values if isinstance(value, Scan)]

    @property
    def indices(self) -> list[Index]:
        indexed = (v for v in self.values if isinstance(v, (Load, Position, NotNegative)))
        return [store.index for store in self.stores] + [value.index for value in indexed]

    @property
    def axes(self) -> frozenset[Axis]:
        """Those of its stores."""
        return frozenset().union(*(store.index.axes for store in self.stores))

    def changed(
        self,
        change: Callable[[Value, Value], Value] = lambda old, new: new,
        reindex: Reindex = lambda index: index,
    ) -> "Stage":
        new = iter(rewritten([v for s in self.stores for v in (s.value, s.mask)], change, reindex))
        return Stage(
            tuple(Store(s.pointer, reindex(s.index), next(new), next(new)) for s in self.stores)
        )

    def substituted(self, values: Mapping[Axis, Index]) -> "Stage":
        return self.changed(reindex=lambda index: index.substituted(values))

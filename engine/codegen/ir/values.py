"""What kernels compute, element by element. Equal values are the same object."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kernelopt.engine.codegen.ir.index import Axis, Index

Reduction = Literal["sum", "max", "fmax", "min", "moments", "softmax", "argmax", "argmin"]
Reindex = Callable[[Index], Index]

# A reduction's state over no elements.
IDENTITY: dict[Reduction, tuple[str, ...]] = {
    "sum": ("0.0",),
    "max": ('float("-inf")',),
    "fmax": ('float("nan")',),  # a maximum that skips NaN
    "min": ('float("inf")',),
    "moments": ("0.0", "0.0", "0.0"),  # mean, sum of squared deviations, count
    "softmax": ('float("-inf")', "0.0"),  # maximum, sum of exp(v - maximum)
    "argmax": ('float("-inf")', 'float("inf")'),  # the value, and its index as a float
    "argmin": ('float("inf")', 'float("inf")'),
}
# What follows the element in the state of one element alone, for the kinds whose states merge.
ONE_ELEMENT: dict[Reduction, list[float]] = {"moments": [0.0, 1.0], "softmax": [1.0]}

MAXIMUM = "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"
MINIMUM = "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"
FMAX = "tl.maximum({0}, {1})"
COMBINE: dict[Reduction, str] = {"sum": "{0} + {1}", "max": MAXIMUM, "fmax": FMAX, "min": MINIMUM}

DEEPEST_VALUE = 200  # the emitter recurses, with three frames to a value
MOST_VALUES = 1200  # in one kernel: twice as many can take half a minute to compile
MOST_COPIES = 10 * MOST_VALUES  # that one rewrite may make, many of which turn out equal


class Unsupported(Exception):
    """These kernels cannot be restated, and are left to the other proposers."""


_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (value := _interned.get(key)) is None:
            value = _interned[key] = super().__call__(*fields)
        return value


class Value(metaclass=_Interning):
    axes: frozenset[Axis]  # those that it varies along
    depth: int

    def __post_init__(self) -> None:
        axes = self._axes(frozenset().union(*(child.axes for child in self.children)))
        depth = 1 + max((child.depth for child in self.children), default=0)
        if depth > DEEPEST_VALUE:
            raise Unsupported("it is too long")
        vars(self).update(axes=axes, depth=depth)

    @property
    def children(self) -> tuple["Value", ...]:
        return ()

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
        [mask] = children
        return Load(self.pointer, reindex(self.index), mask, "0.0" if mask is TRUE else self.other)

    @property
    def address_axes(self) -> frozenset[Axis]:
        return self.index.axes

    def only_where(self, valid: Value) -> Value:
        mask, *rest = self.children
        return self.rebuilt([op(AND, mask, valid), *rest], lambda index: index)


@dataclass(frozen=True, eq=False)
class Gather(Load):
    """A load with a part of its address that is no index, such as a row of an embedding."""

    offset: Value
    in_bounds: Value  # asserted wherever the mask holds

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.mask, self.offset, self.in_bounds)

    @property
    def address_axes(self) -> frozenset[Axis]:
        return self.index.axes | self.offset.axes

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Gather(self.pointer, reindex(self.index), children[0], self.other, *children[1:])


@dataclass(frozen=True, eq=False)
class Checked(Value):
    """An index that addresses no memory, such as a maximum's place in its window."""

    index: Value
    in_bounds: Value  # asserted wherever the mask holds
    mask: Value

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.index, self.in_bounds, self.mask)

    def rebuilt(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Checked(*children)

    def only_where(self, valid: Value) -> Value:
        return Checked(self.index, self.in_bounds, op(AND, self.mask, valid))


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
        return self.kind in ONE_ELEMENT and len(self.arguments) > 1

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
TO_FLOAT = "{0}.to(tl.float32)"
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


def cast(template: str, value: Value) -> Value:
    """Unless it is known to have that type."""
    if isinstance(value, Part):
        return value if template == TO_FLOAT else op(template, value)
    return value if isinstance(value, Op) and value.template == template else op(template, value)


def folded(template: str, terms: Sequence[Value]) -> Value:
    """Pairwise, which is as accurate as the tree that a block's reduction makes."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return op(template, folded(template, terms[:half]), folded(template, terms[half:]))


def number(value: float | str) -> Value:
    return Op(f"tl.full([], {value}, tl.float32)", ())


def not_negative(index: Index) -> Value:
    """In lowest terms, so that the parts of an aligned vector have one mask."""
    if index.lowest >= 0 or index.highest < 0:
        return TRUE if index.lowest >= 0 else FALSE
    unit = math.gcd(*(factor for _, factor in index.terms))
    return NotNegative(index // unit if unit > 1 else index)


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


def at(value: Value, point: Mapping[Axis, Index]) -> Value:
    """The value at that point. A reduction inside it that runs over those axes stays whole."""

    def where_it_varies(old: Value, new: Value) -> Value:
        return old if old.axes.isdisjoint(point) else new

    return rewritten([value], where_it_varies, lambda index: index.substituted(point))[0]


def moved(value: Value, reindex: Reindex, valid: Value) -> Value:
    """The value at other indices, which mean something only where `valid` holds."""

    def within_bounds(old: Value, new: Value) -> Value:
        if isinstance(old, Load) and isinstance(new, Load):
            strays = new.index.lowest < old.index.lowest or new.index.highest > old.index.highest
            if strays or old.mask is not TRUE or isinstance(old, Gather):
                return new.only_where(valid)
        return new.only_where(valid) if isinstance(new, Checked) else new

    return rewritten([value], within_bounds, reindex)[0]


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

    def __post_init__(self) -> None:
        if len(self.values) > MOST_VALUES:
            raise Unsupported("it is too long")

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

    @cached_property
    def in_place(self) -> set[str]:
        """The pointers that it both loads from and stores to."""
        return {store.pointer for store in self.stores} & {load.pointer for load in self.loads}

    @property
    def unreduced_stores(self) -> list[Store]:
        """Those that need not wait for a reduction, or for another load of their buffer."""
        free = (store for store in self.stores if store.pointer not in self.in_place)
        return [store for store in free if not Stage((store,)).reductions]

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

"""The values that kernels compute, element by element. Equal values are the same object."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kernelopt.engine.codegen.ir.errors import require
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.operators import FP32, IDENTITY, ONE_ELEMENT, Operator, Reduction

Reindex = Callable[[Index], Index]
Change = Callable[["Value", "Value"], "Value"]  # a dict's `get` is one that replaces its keys

MAX_DEPTH = 200  # the emitter recurses, with three frames to a value

_OPERATORS = {operator.value: operator for operator in Operator}
_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (value := _interned.get(key)) is None:
            value = _interned[key] = super().__call__(*fields)
        return value


class Value(metaclass=_Interning):
    """A value is a node in a kernel's dataflow graph. Its fields hold its children."""

    children: tuple["Value", ...]
    axes: frozenset[Axis]  # those that it varies along
    depth: int

    def __post_init__(self) -> None:
        fields = [x for f in vars(self).values() for x in (f if isinstance(f, tuple) else [f])]
        children = tuple(field for field in fields if isinstance(field, Value))
        axes = frozenset().union(*(f.axes for f in fields if isinstance(f, (Value, Index))))
        depth = 1 + max((child.depth for child in children), default=0)
        require(depth <= MAX_DEPTH, "a chain of operations is too long")
        vars(self).update(children=children, axes=self._adjust_axes(axes), depth=depth)

    def _adjust_axes(self, of_fields: frozenset[Axis]) -> frozenset[Axis]:
        return of_fields

    def rebuild(self, children: Sequence["Value"], reindex: Reindex) -> "Value":
        """Return the same kind of value, over other children and with its indices changed."""
        return self  # a leaf with no index


@dataclass(frozen=True, eq=False)
class Op(Value):
    """An op is elementwise, and made by `op`. A string is Triton code that no pass inspects."""

    operator: Operator | str
    arguments: tuple[Value, ...]
    dtype: str  # of a CAST or a FULL
    literal: str  # of a constant

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return op(self.operator, *children, dtype=self.dtype, literal=self.literal)

    def render(self, names: Sequence[str]) -> str:
        """Return the Triton code, given the names of the arguments."""
        text = self.operator if isinstance(self.operator, str) else self.operator.value
        return text.format(*names, dtype=self.dtype, literal=self.literal)


@dataclass(frozen=True, eq=False)
class IndexExpr(Value):
    """An index expression is an index that is used as a number."""

    index: Index
    dtype: str

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return IndexExpr(reindex(self.index), self.dtype)


@dataclass(frozen=True, eq=False)
class NotNegative(Value):
    """This is the condition `index >= 0`, the form of every comparison of indices."""

    index: Index

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return not_negative(reindex(self.index))


@dataclass(frozen=True, eq=False)
class Load(Value):
    pointer: str
    index: Index
    mask: Value
    other: str  # what it gives where the mask is false

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        [mask] = children
        return Load(self.pointer, reindex(self.index), mask, "0.0" if mask is TRUE else self.other)

    @property
    def address_axes(self) -> frozenset[Axis]:
        return self.index.axes

    @property
    def is_plain(self) -> bool:
        return self.mask is TRUE and not isinstance(self, Gather)

    def add_mask(self, valid: Value) -> Value:
        mask, *rest = self.children
        return self.rebuild([op(Operator.AND, mask, valid), *rest], lambda index: index)


@dataclass(frozen=True, eq=False)
class Gather(Load):
    """A gather is a load whose address depends on data, such as a row of an embedding."""

    offset: Value
    in_bounds: Value  # asserted wherever the mask holds

    @property
    def address_axes(self) -> frozenset[Axis]:
        return self.index.axes | self.offset.axes

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Gather(self.pointer, reindex(self.index), children[0], self.other, *children[1:])


@dataclass(frozen=True, eq=False)
class BoundsCheck(Value):
    """A bounds check asserts an index that addresses no memory, such as an argmax's."""

    index: Value
    in_bounds: Value  # asserted wherever the mask holds
    mask: Value

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return BoundsCheck(*children)

    def add_mask(self, valid: Value) -> Value:
        return BoundsCheck(self.index, self.in_bounds, op(Operator.AND, self.mask, valid))


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """A reduction runs in fp32 over the points where the mask holds. `Part` reads its result."""

    kind: Reduction
    over: frozenset[Axis]
    mask: Value
    arguments: tuple[Value, ...]  # one element, or a whole state to merge

    @property
    def merges(self) -> bool:
        """Return whether the arguments are a Welford or softmax state, and not one element."""
        return self.kind in ONE_ELEMENT and len(self.arguments) > 1

    @property
    def parts(self) -> tuple[Value, ...]:
        return tuple(Part(self, slot) for slot in range(len(IDENTITY[self.kind])))

    def mask_element(self, mask: Value) -> Value:
        """Return the element where the mask holds, and the identity elsewhere."""
        return op(Operator.WHERE, mask, self.arguments[0], number(IDENTITY[self.kind][0]))

    def _adjust_axes(self, of_fields: frozenset[Axis]) -> frozenset[Axis]:
        return of_fields - self.over

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        over = frozenset().union(*(reindex(axis.index).axes for axis in self.over))
        return Reduce(self.kind, over, children[0], tuple(children[1:]))


@dataclass(frozen=True, eq=False)
class Part(Value):
    """A part is one number of a reduction's state."""

    of: Reduce
    slot: int

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        return Part(children[0], self.slot)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Scan(Value):
    """A scan is the running sum or product along an axis, at one position."""

    operator: Literal["+", "*"]
    along: Axis
    argument: Value
    at: Index

    def _adjust_axes(self, of_fields: frozenset[Axis]) -> frozenset[Axis]:
        return self.argument.axes - {self.along} | self.at.axes

    def rebuild(self, children: Sequence[Value], reindex: Reindex) -> Value:
        require(reindex(self.along.index) == self.along.index, "a scan's axis cannot change")
        return Scan(self.operator, self.along, children[0], reindex(self.at))


@dataclass(frozen=True, eq=False)
class Variable(Value):
    """A variable is something that the kernel already holds, such as an accumulator."""

    name: str
    varies: frozenset[Axis]

    def _adjust_axes(self, of_fields: frozenset[Axis]) -> frozenset[Axis]:
        return self.varies


TRUE: Value = Op(Operator.FULL, (), "tl.int1", "True")
FALSE = Op(Operator.FULL, (), "tl.int1", "False")


def op(operator: Operator | str, *arguments: Value, dtype: str = "", literal: str = "") -> Value:
    """Return the operation, with known conditions folded. An Operator's code becomes that enum."""
    operator = _OPERATORS.get(operator, operator) if isinstance(operator, str) else operator
    if operator is Operator.AND:
        left, right = arguments
        for one, other in ((left, right), (right, left)):
            if one is TRUE or other is FALSE or one is other:
                return other
    if operator is Operator.WHERE and arguments[0] is TRUE:
        return arguments[1]
    return Op(operator, arguments, dtype, literal)


def number(value: float | str) -> Value:
    return op(Operator.FULL, dtype=FP32, literal=str(value))


def to_fp32(value: Value) -> Value:
    return op(Operator.CAST, value, dtype=FP32)


def match(value: Value | None, operator: Operator) -> tuple[Value, ...]:
    """Return the value's arguments if it has that operator, and otherwise an empty tuple."""
    return value.arguments if isinstance(value, Op) and value.operator is operator else ()


def is_cast(value: Value | None, dtype: str) -> bool:
    return isinstance(value, Op) and value.operator is Operator.CAST and value.dtype == dtype


def cast(value: Value, dtype: str) -> Value:
    """Return the value in that dtype, with no cast if it is known to have it."""
    has_dtype = is_cast(value, dtype) or (isinstance(value, Part) and dtype == FP32)
    return value if has_dtype else op(Operator.CAST, value, dtype=dtype)


def fold_pairwise(operator: Operator, terms: Sequence[Value]) -> Value:
    """Combine the terms in a balanced tree, which is as accurate as a block's reduction."""
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return op(operator, *(fold_pairwise(operator, half) for half in halves))


def not_negative(index: Index) -> Value:
    """Return `index >= 0` in lowest terms, so that an aligned vector's parts share a mask."""
    if index.lowest >= 0 or index.highest < 0:
        return TRUE if index.lowest >= 0 else FALSE
    unit = math.gcd(*(factor for _, factor in index.terms))
    return NotNegative(index // unit if unit > 1 else index)


def toposort(roots: Iterable[Value], *, into_reductions: bool = True) -> list[Value]:
    """Return every value that the roots need, each after its children."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed([*roots])]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            done[value] = None
        elif value not in done and (into_reductions or not isinstance(value, Reduce)):
            stack += [(value, True), *((child, False) for child in reversed(value.children))]
    return list(done)


def rewrite(roots: Sequence[Value], change: Change, reindex: Reindex = lambda i: i) -> list[Value]:
    """Rebuild the roots bottom up. `change` gets each value as it was, and as it is rebuilt."""
    new: dict[Value, Value] = {}
    for old in toposort(roots):
        new[old] = change(old, old.rebuild([new[child] for child in old.children], reindex))
    return [new[root] for root in roots]


def evaluate_at(value: Value, point: Mapping[Axis, Index]) -> Value:
    """Return the value at that point. A reduction inside it over those axes stays whole."""

    def keep_if_invariant(old: Value, new: Value) -> Value:
        return old if old.axes.isdisjoint(point) else new

    return rewrite([value], keep_if_invariant, lambda index: index.substitute(point))[0]


def reindex_masked(value: Value, reindex: Reindex, valid: Value) -> Value:
    """Return the value at other indices, with its loads masked where `valid` is false."""

    def mask_strays(old: Value, new: Value) -> Value:
        if isinstance(old, Load) and isinstance(new, Load):
            strays = new.index.lowest < old.index.lowest or new.index.highest > old.index.highest
            if strays or not old.is_plain:
                return new.add_mask(valid)
        return new.add_mask(valid) if isinstance(new, BoundsCheck) else new

    return rewrite([value], mask_strays, reindex)[0]

"""Finds the loop in a long unrolled sum or extreme, so that it can be written as one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import Index, values
from kernelopt.engine.codegen.ir.operators import COMBINE, Operator
from kernelopt.engine.codegen.ir.values import IndexExpr, Load, NotNegative, Op, Value

MIN_TERMS = 12  # fewer are no longer than the loop
PLAIN = (Load, Op, IndexExpr, NotNegative)  # these take one line each, and assert nothing


@dataclass(frozen=True)
class Fold:
    """A fold is a balanced tree of terms that differ only in their loads' constant offsets."""

    operator: Operator
    terms: list[Value]
    offsets: dict[Load, tuple[int, ...]]  # in each term, by the first term's loads that move

    @property
    def merges(self) -> tuple[int, ...]:
        """Return how many subtrees end with each term."""
        return tuple(_count_merges(len(self.terms)))

    @cached_property
    def varying(self) -> set[Value]:
        """Return the first term's values that differ in some other term."""
        found: set[Value] = set(self.offsets)
        for value in values.toposort(self.terms[:1]):
            if not found.isdisjoint(value.children):
                found.add(value)
        return found


def _count_merges(count: int) -> list[int]:
    if count == 1:
        return [0]
    *most, last = *_count_merges(count // 2), *_count_merges(count - count // 2)
    return [*most, last + 1]


def find_fold(value: Value) -> Fold | None:
    """Return the fold that `values.fold_pairwise` made this value of, if it is long."""
    if not isinstance(value, Op) or value.depth < MIN_TERMS.bit_length():
        return None
    if not isinstance(operator := value.operator, Operator) or operator not in COMBINE.values():
        return None
    leaves = _count_leaves(value, operator, {})
    for count in (n for n in range(min(leaves, 256), MIN_TERMS - 1, -1) if leaves % n == 0):
        terms = list(_split(value, operator, count))
        if len(terms) == count and (offsets := _find_offsets(terms)):
            return Fold(operator, terms, offsets)
    return None


def _count_leaves(value: Value, operator: Operator, known: dict[Value, int]) -> int:
    if value not in known:
        halves = values.match(value, operator)
        known[value] = sum(_count_leaves(half, operator, known) for half in halves) or 1
    return known[value]


def _split(value: Value, operator: Operator, count: int) -> Iterator[Value]:
    if count == 1:
        yield value
    elif halves := values.match(value, operator):
        yield from _split(halves[0], operator, count // 2)
        yield from _split(halves[1], operator, count - count // 2)


def _find_offsets(terms: list[Value]) -> dict[Load, tuple[int, ...]]:
    """Return the offsets of each load that moves, or nothing if the terms differ in other ways."""
    nodes = [values.toposort([term]) for term in terms]
    if len(set(map(len, nodes))) > 1 or not all(type(value) in PLAIN for value in nodes[0]):
        return {}
    loads = [[value for value in own if isinstance(value, Load)] for own in nodes]
    offsets = {
        alike[0]: tuple(load.index.constant for load in alike)
        for alike in zip(*loads, strict=False)
        if len({load.index.constant for load in alike}) > 1
    }
    if any(max(map(abs, each)) > MAX_INT32_OFFSET for each in offsets.values()):
        return {}
    return offsets if all(_move(terms[0], offsets, at) is it for at, it in enumerate(terms)) else {}


def _move(term: Value, offsets: dict[Load, tuple[int, ...]], at: int) -> Value:
    def change(old: Value, new: Value) -> Value:
        if not (isinstance(old, Load) and isinstance(new, Load) and old in offsets):
            return new
        return Load(new.pointer, Index(new.index.terms, offsets[old][at]), new.mask, new.other)

    return values.rewrite([term], change)[0]

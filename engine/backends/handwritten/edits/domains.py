"""A domain is the set of launches that a guard admits. Its text is read, and never run."""

import ast
import bisect
import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core.recording import Overlap

ROWS = "rows"
MAX_ROWS = 1 << 40
_OPERATORS = {ast.Add: operator.add, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


@dataclass(frozen=True)
class Domain:
    """No integer in its facts falls as `variable` goes from `low` to `high`."""

    facts: Mapping[str, str]
    overlap: Overlap = ()
    low: int = 0
    high: int = 0
    variable: str = ROWS

    def find_shared(self, other: "Domain") -> range:
        """Return the row counts at which `other` may admit the same launch, in range or not."""
        keys = sorted(self.facts.keys() & other.facts.keys())
        flat = {key for key in keys if any(is_flat(it.facts[key]) for it in (self, other))}

        def read(domain: Domain, key: str, rows: int) -> list[Any]:
            values = evaluate(domain.facts[key], rows, domain.variable)
            sizes = (value for value in values if type(value) is int)
            return [*values[:1], math.prod(sizes)] if key in flat else values

        def find_sides(rows: int) -> set[int]:
            """Tell whether some values are below the other's (-1), above (1), or both."""
            sides = set() if self.overlap == other.overlap else {-1, 1}
            for key in keys:
                own = read(self, key, rows)
                lows, highs = read(other, key, other.low), read(other, key, other.high)
                if len(own) != len(lows):
                    return {-1, 1}
                for value, low, high in zip(own, lows, highs, strict=True):
                    if {type(value), type(low), type(high)} == {int}:
                        sides |= {-1} if value < low else {1} if value > high else set()
                    elif value != low and "float" not in (value, low):
                        return {-1, 1}
            return sides

        counts = range(MAX_ROWS)
        start = bisect.bisect_left(counts, True, key=lambda rows: -1 not in find_sides(rows))
        return range(start, bisect.bisect_left(counts, True, key=lambda n: 1 in find_sides(n)))

    def find_rows(self, launch: "Domain") -> int | None:
        """Return the row count at which it admits a single launch, if it does."""
        shared = self.find_shared(launch)
        rows = max(shared.start, self.low)
        is_admitted = launch.facts.keys() <= self.facts.keys() and rows in shared
        return rows if is_admitted and rows <= self.high else None


def evaluate(text: str, rows: int, variable: str = ROWS) -> list[Any]:
    """Return the leaves of a fact for a row count. A leaf that is no constant stays text."""

    def leaves(node: ast.expr) -> list[Any]:
        match node:
            case ast.Tuple(items) | ast.List(items):
                return [leaf for item in items for leaf in leaves(item)]
            case ast.Subscript(value, index):  # a pin's `float32[8, 16]`
                return [*leaves(value), *leaves(index)]
            case ast.Name(name) if name == variable:
                return [rows]
            case ast.Constant(value):
                return [value]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                match leaves(left), leaves(right):
                    case [int(a)], [int(b)] if b:
                        return [_OPERATORS[type(op)](a, b)]
        return [ast.unparse(node)]

    return leaves(parse_fact(text))


@functools.lru_cache(maxsize=1024)
def parse_fact(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def read_tensor(text: str) -> list[ast.expr]:
    """Return what follows the dtype in a Triton guard's fact, or nothing if it is no tensor's."""
    match parse_fact(text):
        case ast.Tuple([ast.Attribute(), *sizes]) | ast.List([ast.Attribute(), *sizes]):
            return sizes
    return []


def is_flat(text: str) -> bool:
    """Tell whether the fact is `[dtype, numel]`, which a contiguous tensor of any shape meets."""
    return text.startswith("[") and bool(read_tensor(text))

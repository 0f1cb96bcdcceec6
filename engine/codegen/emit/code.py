"""A kernel's text as it is being written: nested scopes, and integer arithmetic."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelopt.engine.codegen.ir.index import Atom, Axis, Index, PositivePart
from kernelopt.engine.codegen.ir.values import Reduce, Value

# Below int32's limit by more than a block, since padded lanes count past the end.
MAX_INT32_OFFSET = 2**31 - 2**17


@dataclass(eq=False)
class Scope:
    """A scope is the body of the kernel or of a loop.

    A loop's text joins its parent's only when it is closed, so loop invariants can go in front.
    """

    axes: frozenset[Axis]
    parent: "Scope | None" = None
    lines: list[str] = field(default_factory=list)
    names: dict[Value | Atom, str] = field(default_factory=dict)
    states: dict[Reduce, list[Value]] = field(default_factory=dict)

    def find_outermost(self, axes: frozenset[Axis]) -> "Scope":
        if self.parent and axes <= self.parent.axes:
            return self.parent.find_outermost(axes)
        return self

    def close(self, header: str) -> None:
        assert self.parent
        self.parent.lines += [header, *(f"    {line}" for line in self.lines)]


class Code:
    def __init__(self) -> None:
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        # Each axis in terms of the variables that walk it, which are axes named as in the text.
        self.coordinates: dict[Axis, Index] = {}

    def make_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counters[prefix])}"

    def assign(self, scope: Scope, prefix: str, text: str) -> str:
        name = self.make_name(prefix)
        scope.lines.append(f"{name} = {text}")
        return name

    def write_terms(self, index: Index, scope: Scope) -> tuple[list[str], list[str]]:
        """Return the terms whose sum fits in 32 bits, and the others in 64 bits."""
        return self._write_terms(index.substitute(self.coordinates), scope)

    def write_index(self, index: Index, scope: Scope) -> str:
        narrow, wide = self.write_terms(index, scope)
        return write_sum([*narrow, *wide])

    def _write_terms(self, index: Index, scope: Scope) -> tuple[list[str], list[str]]:
        narrow, wide, reach = [], [], abs(index.constant)
        for atom, factor in index.terms:
            name = self._write_atom(atom, scope)
            reach += abs(factor) * atom.highest
            if reach > MAX_INT32_OFFSET:
                wide.append(_write_product(f"tl.cast({name}, tl.int64)", factor))
            else:
                narrow.append(_write_product(name, factor))
        if index.constant:
            terms = narrow if abs(index.constant) <= MAX_INT32_OFFSET else wide
            terms.append(str(index.constant))
        return narrow, wide

    def _write_atom(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, Axis):
            return atom.name
        scope = scope.find_outermost(atom.axes)
        if atom not in scope.names:
            narrow, wide = self._write_terms(atom.base, scope)
            text = write_sum([*narrow, *wide])
            if isinstance(atom, PositivePart):
                text = f"tl.maximum({text}, 0)"
            else:
                text = text if text.isidentifier() else f"({text})"
                text += f" // {atom.divisor}" if atom.divisor > 1 else ""
                text += f" % {atom.modulus}" if atom.modulus else ""
            scope.names[atom] = self.assign(scope, "d", text)
        return scope.names[atom]


def _write_product(name: str, factor: int) -> str:
    return {1: name, -1: f"-{name}"}.get(factor, f"{factor} * {name}")


def write_sum(terms: Sequence[str]) -> str:
    return " + ".join(terms).replace("+ -", "- ") or "0"

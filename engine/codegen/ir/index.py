"""Integer expressions over loop axes, kept in a normal form and simplified by their ranges."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

MAX_TRACED_AXIS = 4096


@dataclass(frozen=True, order=True)
class Axis:
    """An axis is a loop variable that runs from 0 to `extent` - 1."""

    name: str
    extent: int

    @property
    def index(self) -> "Index":
        return Index(((self, 1),)) if self.extent > 1 else Index()

    @property
    def highest(self) -> int:
        return self.extent - 1

    @property
    def axes(self) -> frozenset["Axis"]:
        return frozenset([self])


@dataclass(frozen=True)
class DivMod:
    """This is `base // divisor % modulus`. With no negative base, Triton rounds as Python does."""

    base: "Index"
    divisor: int
    modulus: int | None

    @property
    def highest(self) -> int:
        return self.modulus - 1 if self.modulus else self.base.highest // self.divisor

    @property
    def axes(self) -> frozenset[Axis]:
        return self.base.axes


@dataclass(frozen=True)
class PositivePart:
    """This is `max(base, 0)` of a base that takes both signs. It clamps an index at an edge."""

    base: "Index"

    @property
    def highest(self) -> int:
        return self.base.highest

    @property
    def axes(self) -> frozenset[Axis]:
        return self.base.axes


Atom = Axis | DivMod | PositivePart


@dataclass(frozen=True)
class Index:
    """An index is a constant plus multiples of atoms."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def normalize(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> "Index":
        factors: Counter[Atom] = Counter()
        for atom, factor in terms:
            factors[atom] += factor
        ordered = sorted(factors.items(), key=lambda term: (abs(term[1]), repr(term[0])))
        return Index(tuple(term for term in ordered if term[1]), constant)._rejoin()

    def _rejoin(self) -> "Index":
        """Merge `x % a + x // a % b * a` back into `x % (a * b)`."""
        for low, factor in self.terms:
            if not isinstance(low, DivMod) or not low.modulus:
                continue
            above = (low.base, low.divisor * low.modulus, factor * low.modulus)
            for high, its_factor in self.terms:
                if isinstance(high, DivMod) and (high.base, high.divisor, its_factor) == above:
                    joined = low.base // low.divisor
                    joined = joined % (low.modulus * high.modulus) if high.modulus else joined
                    rest = tuple(term for term in self.terms if term[0] not in (low, high))
                    return Index(rest, self.constant) + joined * factor
        return self

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.axes for atom, _ in self.terms))

    @cached_property
    def lowest(self) -> int:
        return self.constant + sum(min(0, factor * atom.highest) for atom, factor in self.terms)

    @cached_property
    def highest(self) -> int:
        return self.constant + sum(max(0, factor * atom.highest) for atom, factor in self.terms)

    def stride(self, axis: Axis) -> int:
        """Return how far a step along the axis moves. Inside a DivMod, that is an estimate."""
        return sum(
            factor if isinstance(atom, Axis) else factor * atom.base.stride(axis)
            for atom, factor in self.terms
            if axis in atom.axes and not isinstance(atom, PositivePart)
        )

    @property
    def positive_part(self) -> "Index":
        """Return `max(self, 0)`."""
        if self.lowest >= 0:
            return self
        if self.highest <= 0:
            return Index()
        if len(self.axes) > 1 or any(self.find_divmods()) or extent(self.axes) > MAX_TRACED_AXIS:
            return Index(((PositivePart(self), 1),))
        # Written by where it bends, so that equal functions of one axis are equal indices.
        [axis] = self.axes
        points = [max(0, self._evaluate_at(point)) for point in range(axis.extent)]
        slopes = [after - before for before, after in itertools.pairwise(points)]
        bends = enumerate(after - before for before, after in itertools.pairwise(slopes))
        terms = [(PositivePart(axis.index - at - 1), bend) for at, bend in bends if bend]
        return Index.normalize([(axis, slopes[0]), *terms], points[0])

    def _evaluate_at(self, point: int) -> int:
        """Return the value at a point, for an index with one axis and no DivMod."""
        return self.constant + sum(
            factor * (point if isinstance(atom, Axis) else max(0, atom.base._evaluate_at(point)))
            for atom, factor in self.terms
        )

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return Index.normalize(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return Index.normalize(
            ((atom, its * factor) for atom, its in self.terms), self.constant * factor
        )

    def __floordiv__(self, divisor: int) -> "Index":
        quotient, rest = self._divide(divisor)
        if rest.highest < divisor:
            return quotient
        if coarse := rest._coarsen(divisor):
            unit, units, _ = coarse
            return quotient + units // (divisor // unit)
        digit = DivMod(rest, divisor, None)
        if (inner := rest._only_divmod) and (inner.modulus or 0) % divisor == 0:
            modulus = inner.modulus and inner.modulus // divisor
            digit = DivMod(inner.base, inner.divisor * divisor, modulus)
        return quotient + Index(((digit, 1),))

    def __mod__(self, modulus: int) -> "Index":
        _, rest = self._divide(modulus)
        if rest.highest < modulus:
            return rest
        if coarse := rest._coarsen(modulus):
            unit, units, fine = coarse
            return units % (modulus // unit) * unit + fine
        digit = DivMod(rest, 1, modulus)
        if (inner := rest._only_divmod) and (inner.modulus or 0) % modulus == 0:
            digit = DivMod(inner.base, inner.divisor, modulus)
        return Index(((digit, 1),))

    @property
    def _only_divmod(self) -> DivMod | None:
        match self:
            case Index(terms=((DivMod() as digit, 1),), constant=0):
                return digit
        return None

    def _divide(self, divisor: int) -> tuple["Index", "Index"]:
        """Return the quotient, and a remainder whose lowest value is in [0, divisor)."""
        rest = Index(tuple(term for term in self.terms if term[1] % divisor), self.constant)
        whole = ((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        carried = rest.lowest // divisor
        return Index.normalize(whole, carried), rest - carried * divisor

    def _coarsen(self, divisor: int) -> tuple[int, "Index", "Index"] | None:
        """Split into `unit * units + fine`, where `unit` divides the divisor and exceeds `fine`."""
        for unit in sorted({math.gcd(divisor, f) for _, f in self.terms} - {1}, reverse=True):
            units, fine = self._divide(unit)
            if fine.highest < unit:
                return unit, units, fine
        return None

    def substitute(self, values: Mapping[Axis, "Index"]) -> "Index":
        if self.axes.isdisjoint(values):
            return self
        terms: list[tuple[Atom, int]] = []
        constant = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, Axis):
                new = values.get(atom, atom.index)
            elif isinstance(atom, PositivePart):
                new = atom.base.substitute(values).positive_part
            else:
                new = atom.base.substitute(values) // atom.divisor
                new = new % atom.modulus if atom.modulus else new
            terms += [(part, its * factor) for part, its in new.terms]
            constant += new.constant * factor
        return Index.normalize(terms, constant)

    @property
    def is_one_to_one(self) -> bool:
        """Return whether each axis steps further than all those before it reach."""
        reach = 0
        for atom, factor in self.terms:
            if not isinstance(atom, Axis) or factor <= reach:
                return False
            reach += factor * atom.highest
        return True

    def solve(self, position: "Index") -> dict[Axis, "Index"]:
        """Return the axes' values at which this one-to-one index's terms add up to `position`."""
        solved = {}
        for atom, stride in reversed(self.terms):
            [axis] = atom.axes
            solved[axis], position = position // stride, position % stride
        return solved

    def find_divmods(self) -> Iterable[DivMod]:
        for atom, _ in self.terms:
            if not isinstance(atom, Axis):
                yield from atom.base.find_divmods()
            if isinstance(atom, DivMod):
                yield atom


def cdiv(numerator: int, denominator: int) -> int:
    return -(numerator // -denominator)


def extent(axes: Iterable[Axis]) -> int:
    """Return the number of points that the axes span together."""
    return math.prod(axis.extent for axis in axes)


def apply_strides(axes: Iterable[Axis], strides: Iterable[int]) -> Index:
    return sum((axis.index * stride for axis, stride in zip(axes, strides, strict=True)), Index())


def flatten(axes: Iterable[Axis]) -> Index:
    """Return a dense index over the axes, in which the first varies fastest."""
    total, stride = Index(), 1
    for axis in axes:
        total, stride = total + axis.index * stride, stride * axis.extent
    return total


def unflatten(position: Index, axes: Iterable[Axis]) -> dict[Axis, Index]:
    values, stride = {}, 1
    for axis in axes:
        values[axis], stride = position // stride % axis.extent, stride * axis.extent
    return values

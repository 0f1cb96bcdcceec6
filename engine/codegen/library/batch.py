"""Counts that depend on a library call's batch, which a plan for a range takes at launch.

Such a plan is laid out for the largest batch, so its offsets are wide enough for all others. The
batch is the slowest part of every grid and scratch buffer, so a smaller one just ends them sooner.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelopt.engine.codegen.ir.index import Axis, cdiv, extent
from kernelopt.engine.codegen.passes.dynamic_sizes import BATCH_AXIS, SAMPLES


@dataclass(frozen=True)
class Varying:
    """This is `term * factor`, where the term is code that reads a launch's number of samples."""

    term: str = SAMPLES
    factor: int = 1

    def __mul__(self, other: "Count") -> "Varying":
        if isinstance(other, int):
            return Varying(self.term, self.factor * other)
        return Varying(f"{self.term} * {other.term}", self.factor * other.factor)

    __rmul__ = __mul__

    def __str__(self) -> str:
        return self.term if self.factor == 1 else f"{self.term} * {self.factor}"


Count = int | Varying


def is_batch(axis: Axis) -> bool:
    return axis.name == BATCH_AXIS


def count_points(*axes: Axis) -> Count:
    """Return the number of points that the axes span at a launch."""
    fixed = extent(axis for axis in axes if not is_batch(axis))
    return Varying(factor=fixed) if any(map(is_batch, axes)) else fixed


def count_blocks(count: Count, block: int) -> Count:
    """Return how many blocks cover the count."""
    return cdiv(count, block) if isinstance(count, int) else Varying(f"tl.cdiv({count}, {block})")


def find_last(count: Count) -> Count:
    return count - 1 if isinstance(count, int) else Varying(f"({count} - 1)")


def put_batch_last(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=is_batch)

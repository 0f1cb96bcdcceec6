"""How a product is tiled and launched, and the settings that lie next to that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kernelopt.engine.codegen.library.tile import LARGEST_BLOCK

Tiled = TypeVar("Tiled", bound="Blocks")

WARPS = (4, 8, 16)  # tensor cores take warps in groups of four
TENSOR_CORE_ROWS = 64  # for each group
ENOUGH_PROGRAMS = 128  # to fill a card
STAGES = range(1, 6)
SUMS_PER_THREAD = range(2, 129)  # more would spill
# A pipeline that is shorter or shallower than this no longer hides the loads' latency.
USEFUL_STAGES, USEFUL_DEPTH = 3, 32
USEFUL_AREA = 128 * 128  # a larger tile gains little


@dataclass(frozen=True)
class Blocks:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // (32 * self.warps)

    @property
    def launch(self) -> str:
        return f"num_warps={self.warps}, num_stages={self.stages}"

    def holding(self, results: int) -> "Blocks":
        """A tile that is small enough for that many, which a pooling's window needs at once."""
        if results * self.sums_per_thread < SUMS_PER_THREAD.stop:
            return self
        if self.rows > self.columns and self.rows > TENSOR_CORE_ROWS * self.warps // 4:
            return replace(self, rows=self.rows // 2).holding(results)
        return replace(self, columns=self.columns // 2).holding(results)

    def shared_bytes(self, itemsize: int, *, converts_rows: bool = False) -> int:
        """Estimate the shared memory of a tile whose dots use `mma.sync`, as on sm_80 and sm_120.

        Triton buffers both factors for all stages but one. Afterwards it may pass the whole fp32
        result through the same memory, to change its layout.
        """
        buffered = max(1, self.stages - 1) * (self.rows + self.columns)
        converted = self.rows if converts_rows else 0
        return max((buffered + converted) * self.depth * itemsize, self.rows * self.columns * 4)

    def shrink(self: Tiled) -> Tiled:
        """Return the tile with less shared memory, giving up first what costs the least speed."""
        if self.rows * self.columns <= USEFUL_AREA:
            if self.stages > USEFUL_STAGES:
                return replace(self, stages=self.stages - 1)
            if self.depth > USEFUL_DEPTH:
                return replace(self, depth=self.depth // 2)
        if self.rows > self.columns:
            return replace(self, rows=self.rows // 2)
        return replace(self, columns=self.columns // 2)

    def neighbours(self: Tiled) -> list[Tiled]:
        near = (replace(self, **changes) for changes in self._moves())
        return [each for each in near if each._is_sensible()]

    def _moves(self) -> Iterator[dict[str, Any]]:
        for names in ("rows", "columns", "depth", "warps", "rows warps", "columns warps"):
            yield {name: getattr(self, name) * 2 for name in names.split()}
            yield {name: getattr(self, name) // 2 for name in names.split()}
        yield from ({"stages": self.stages + step} for step in (1, -1))

    def _is_sensible(self) -> bool:
        is_launchable = self.warps in WARPS and self.stages in STAGES and self.depth > 0
        is_masked = max(self.rows, self.columns) <= LARGEST_BLOCK
        return is_launchable and is_masked and self.sums_per_thread in SUMS_PER_THREAD

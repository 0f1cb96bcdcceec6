"""The tile sizes, warps and pipeline stages of a GEMM or a convolution, and their neighbors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

Tiled = TypeVar("Tiled", bound="TileConfig")

MAX_BLOCK = 1024  # an axis that is a multiple of it gets no mask
WARPS = (4, 8, 16)  # tensor cores take warps in groups of four
TENSOR_CORE_ROWS = 64  # for each group
ENOUGH_PROGRAMS = 128  # to keep every SM busy
STAGES = range(1, 6)
ACCUMULATORS = range(2, 129)  # for each thread: more would spill
# A pipeline that is shorter or shallower than this no longer hides the loads' latency.
USEFUL_STAGES, USEFUL_BLOCK_K = 3, 32
USEFUL_AREA = 128 * 128  # a larger tile gains little


@dataclass(frozen=True)
class TileConfig:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    @classmethod
    def read(cls: type[Tiled], stored: Mapping[str, Any]) -> Tiled:
        """Return the config that a recipe holds, without what follows from it, such as split-K."""
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @property
    def accumulators(self) -> int:
        return self.block_m * self.block_n // (32 * self.num_warps)

    def shrink_to_hold(self, tiles: int, min_n: int = 1) -> "TileConfig":
        """Return a tile with at least `min_n` columns, of which a thread can hold that many."""
        if self.block_n < min_n:
            return replace(self, block_n=2 * self.block_n).shrink_to_hold(tiles, min_n)
        if tiles * self.accumulators < ACCUMULATORS.stop:
            return self
        has_rows = self.block_m > TENSOR_CORE_ROWS * self.num_warps // 4
        has_columns = self.block_n // 2 >= min_n
        if has_rows and (self.block_m > self.block_n or not has_columns):
            return replace(self, block_m=self.block_m // 2).shrink_to_hold(tiles, min_n)
        narrow = replace(self, block_n=self.block_n // 2)
        return narrow.shrink_to_hold(tiles, min_n) if has_columns else self

    def estimate_shared_bytes(self, itemsize: int, *, converts_left: bool = False) -> int:
        """Estimate the shared memory of a tile whose dots use `mma.sync`, as on sm_80 and sm_120.

        Triton buffers both operands for all stages but one. Afterwards it may pass the whole fp32
        result through the same memory, to change its layout.
        """
        buffered = max(1, self.num_stages - 1) * (self.block_m + self.block_n)
        converted = self.block_m if converts_left else 0
        result_bytes = self.block_m * self.block_n * 4
        return max((buffered + converted) * self.block_k * itemsize, result_bytes)

    def shrink(self: Tiled) -> Tiled:
        """Return the tile with less shared memory, giving up first what costs the least speed."""
        if self.block_m * self.block_n <= USEFUL_AREA:
            if self.num_stages > USEFUL_STAGES:
                return replace(self, num_stages=self.num_stages - 1)
            if self.block_k > USEFUL_BLOCK_K:
                return replace(self, block_k=self.block_k // 2)
        if self.block_m > self.block_n:
            return replace(self, block_m=self.block_m // 2)
        return replace(self, block_n=self.block_n // 2)

    def list_neighbors(self: Tiled) -> list[Tiled]:
        near = (replace(self, **changes) for changes in self._list_moves())
        return [each for each in near if each._is_sensible()]

    def _list_moves(self) -> Iterator[dict[str, Any]]:
        singles = ("block_m", "block_n", "block_k", "num_warps")
        for names in (*singles, "block_m num_warps", "block_n num_warps"):
            yield {name: getattr(self, name) * 2 for name in names.split()}
            yield {name: getattr(self, name) // 2 for name in names.split()}
        yield from ({"num_stages": self.num_stages + step} for step in (1, -1))

    def _is_sensible(self) -> bool:
        is_launchable = self.num_warps in WARPS and self.num_stages in STAGES and self.block_k > 0
        is_masked = max(self.block_m, self.block_n) <= MAX_BLOCK
        return is_launchable and is_masked and self.accumulators in ACCUMULATORS


def choose_block(size: int, smallest: int, largest: int) -> int:
    """Return the power of two that covers the size, within bounds."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))

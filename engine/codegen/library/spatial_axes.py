"""Where a convolution's windows lie on each spatial axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv
from kernelopt.engine.codegen.library.call_site import CallSite
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import View


@dataclass(frozen=True)
class SpatialAxis:
    """A spatial axis says where a convolution's windows lie along one dimension.

    A transposed convolution is computed phase by phase: a phase is the outputs that lie a stride
    apart, which share their taps. If a pooling's window spans phases, each of its taps has its own.
    """

    axis: Axis  # of the epilogue
    pooled: int = 1  # its step through the result
    length: int = 1  # of the input
    memory_stride: int = 0
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    is_transposed: bool = False
    pools_phases: bool = False

    @property
    def period(self) -> int:
        return self.stride if self.is_transposed else 1

    @property
    def phase(self) -> Axis:
        """Return the axis of the phases that programs or lanes take."""
        return Axis(f"{self.axis.name}phase", 1 if self.pools_phases else self.period)

    @property
    def outputs(self) -> Axis:
        """Return the axis that counts the outputs within one phase."""
        return Axis(f"{self.axis.name}turn", cdiv(self.axis.extent, self.phase.extent))

    @property
    def skip(self) -> int:
        """Return the distance from one tap that meets the input to the next."""
        return self.period // math.gcd(self.period, self.dilation)

    @property
    def delta(self) -> int:
        """Return how far the input moves between those taps."""
        return -self.dilation * self.skip // self.stride if self.is_transposed else self.dilation

    @property
    def scale(self) -> int:
        """Return how far the input moves with each output of a phase."""
        return 1 if self.is_transposed else self.stride

    @property
    def pitch(self) -> int:
        """Return how far it moves from one of the epilogue's points to the next of its phase."""
        return self.pooled // self.period if self.pools_phases else self.pooled * self.scale

    @property
    def is_padded(self) -> bool:
        is_one_to_one = self.kernel * self.stride * self.dilation == 1
        return self.padding > 0 or (self.is_transposed and not is_one_to_one)

    def find_first_tap(self, phase: int) -> tuple[int, int]:
        """Return the first tap that meets the input in that phase, and where it first does so."""
        if not self.is_transposed:
            return 0, -self.padding
        for tap in range(self.kernel):
            place, is_between = divmod(phase + self.padding - tap * self.dilation, self.stride)
            if not is_between:
                return tap, place
        return self.kernel, 0

    def shift(self, at: Index, phase: int) -> tuple[Index, Index]:
        """Return the first tap at that place of a pooling's window, and how far the input moved."""
        first, place = self.find_first_tap(phase)
        start = self.find_first_tap(0)[1]
        if self.pools_phases:
            return (at + self.padding) % self.stride, (at + self.padding) // self.stride - start
        return Index((), first), at * self.scale + (place - start)


def pad_to_3d(numbers: Sequence[int], absent: int = 0) -> tuple[int, ...]:
    """Return the numbers with `absent` for the leading axes that a smaller convolution lacks."""
    return (absent,) * (3 - len(numbers)) + tuple(numbers)


def find_spatial_axes(site: CallSite, source: View) -> list[SpatialAxis]:
    """Return the three spatial axes. `source` is the call's input, or a copy of it."""
    library, epilogue = site.call, site.epilogue
    weight, keywords = library.operands[1], library.keywords
    rank, is_transposed = len(source.shape) - 2, bool(keywords["transposed"])
    stride, padding, dilation = library_calls.get_geometry(library)

    def is_pooled(dim: int) -> bool:
        return epilogue.steps[dim] > 1 or any(tap[dim] != Index() for tap in epilogue.taps.values())

    spatial = [
        SpatialAxis(
            axis=epilogue.axes[2 + at],
            pooled=epilogue.steps[2 + at],
            length=source.shape[2 + at],
            memory_stride=source.stride[2 + at],
            kernel=weight.shape[2 + at],
            stride=stride[at],
            padding=padding[at],
            dilation=dilation[at],
            is_transposed=is_transposed,
            pools_phases=is_transposed and stride[at] > 1 and is_pooled(2 + at),
        )
        for at in range(rank)
    ]
    whole = [axis.extent for axis in epilogue.axes[:2]] == list(library.result.shape[:2])
    require(whole, "it pools or crops over channels")
    for each in (each for each in spatial if each.pools_phases):
        is_in_step = each.pooled % each.period == 0 or each.axis.extent == 1
        require(is_in_step and each.dilation == 1, "its windows are out of step with the phases")
    reach = sum((n - 1) * step for n, step in zip(source.shape[1:], source.stride[1:], strict=True))
    pixels = math.prod(library.result.shape[2:])
    require(max(reach, pixels, 16 * math.prod(weight.shape)) < 2**30, "it needs 64-bit offsets")
    absent = [SpatialAxis(Axis(f"none{at}", 1)) for at in range(3 - rank)]
    return [*absent, *spatial]

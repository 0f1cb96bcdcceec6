"""Cuts a convolution's result into patches, each of which is one row of a GEMM.

The outputs of a patch share one window of the input, and become more columns. That fills a dot
that has few channels, and makes a transposed convolution an ordinary one. The price is a zero
weight wherever a place in the window is no tap of some output.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelopt.engine.codegen.ir import require
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent
from kernelopt.engine.codegen.ir.tiling import VECTOR
from kernelopt.engine.codegen.library.call_site import CallSite
from kernelopt.engine.codegen.library.spatial_axes import SpatialAxis, find_spatial_axes, pad_to_3d
from kernelopt.engine.codegen.library.tile_config import choose_block
from kernelopt.engine.core import library_calls

MULTIPLES = (1, 2, 4, 8)  # of the smallest patch, on each axis
LOAD_COST = 64  # loading an element of a window takes about as long as this many columns do


@dataclass(frozen=True)
class PatchAxis:
    """A patch axis says where the patches and their windows lie along one dimension."""

    spatial: SpatialAxis
    size: int  # outputs in a patch
    reach: int  # the farthest offset at which the epilogue reads the result
    shift: int = 0  # the first patch starts this far before the result

    @property
    def within(self) -> Axis:
        return Axis(f"{self.spatial.axis.name}within", self.size)

    @property
    def patches(self) -> Axis:
        axis = self.spatial.axis
        return Axis(f"{axis.name}patch", cdiv(axis.extent + self.shift, self.size))

    @property
    def place(self) -> Index:
        """Return an output's place on the epilogue's axis."""
        return self.patches.index * self.size + self.within.index + -self.shift

    @property
    def step(self) -> int:
        """Return how far the input moves from one patch to the next."""
        return self.size * self.spatial.pooled * self.spatial.scale // self.spatial.phase.extent

    @property
    def _tap_terms(self) -> tuple[int, int]:
        """Return how far the dilated tap moves with the input's place, and with the output's."""
        it = self.spatial
        return (-it.stride, it.pooled) if it.is_transposed else (1, -it.stride * it.pooled)

    @cached_property
    def window(self) -> range:
        """Return the places in the input that the first patch reads, evenly spaced."""
        it, (by_input, by_output) = self.spatial, self._tap_terms
        pairs = itertools.product(range(it.kernel), range(-self.shift, self.size - self.shift))
        distances = (tap * it.dilation - it.padding - at * by_output for tap, at in pairs)
        places = {each // by_input for each in distances if each % by_input == 0}
        first = min(places)
        return range(first, max(places) + 1, math.gcd(*(at - first for at in places)) or 1)

    @property
    def tap_formula(self) -> tuple[int, int, int]:
        """Return a, b and c, where a + b * u + c * v is output v's dilated tap at window[u]."""
        by_input, by_output = self._tap_terms
        first = self.spatial.padding + self.window.start * by_input - self.shift * by_output
        return first, self.window.step * by_input, by_output

    @property
    def length(self) -> int:
        """Return how much of the input all windows span, padding included."""
        last = self.patches.highest * self.step + self.reach * self.spatial.scale
        return last + self.window[-1] - self.window[0] + 1


@dataclass(frozen=True)
class Patching:
    """A patching lays a convolution out as a GEMM over a padded, channels-last copy of its input.

    A row of that GEMM is a window, read in runs of neighboring pixels and their channels. Every
    run starts and ends on a whole vector.
    """

    axes: tuple[PatchAxis, ...]  # always three
    inputs: int  # channels in one group
    outputs: int

    @property
    def columns(self) -> int:
        return self.outputs * math.prod(axis.size for axis in self.axes)

    @property
    def channels(self) -> int:
        """Return the copy's channels, padded until every run starts on a vector."""
        last = self.axes[-1]
        is_dilated, is_shifted = last.window.step > 1, last.reach > 0
        pixels = 1 if is_dilated or is_shifted else math.gcd(last.step, VECTOR)
        return _round_up(self.inputs, VECTOR // pixels)

    @property
    def line(self) -> int:
        """Return how much of K one line of a window takes."""
        return _round_up(len(self.axes[-1].window) * self.channels, VECTOR)

    @property
    def k(self) -> int:
        return self.line * math.prod(len(axis.window) for axis in self.axes[:-1])

    @property
    def lengths(self) -> tuple[int, ...]:
        """Return the copy's lengths. Its lines are whole vectors, so the last run fits too."""
        *outer, last = (axis.length for axis in self.axes)
        return (*outer, _round_up(last, VECTOR // math.gcd(self.channels, VECTOR)))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.channels * math.prod(self.lengths[at + 1 :]) for at in range(3))

    @property
    def volume(self) -> int:
        """Return the size of one group of one image in the copy."""
        return self.channels * math.prod(self.lengths)

    @property
    def runs(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Return the length of a window's runs, and their number and distance on each axis."""
        *outer, last = windows = [axis.window for axis in self.axes]
        length = self.line if last.step == 1 else self.channels
        steps = tuple(it.step * by for it, by in zip(windows, self.strides, strict=True))
        return length, (*map(len, outer), self.line // length), steps

    def estimate_cost(self, max_columns: int) -> int:
        """Return a measure of the GEMM's time for one image, to compare patchings by."""
        block = choose_block(self.columns, 16, max_columns)
        rows = extent(axis.patches for axis in self.axes)
        return rows * _round_up(self.k, 32) * cdiv(self.columns, block) * (LOAD_COST + block)


def choose_patching(site: CallSite, max_columns: int) -> Patching:
    """Return the cheapest patching. A patch grows only while its outputs fit in one tile."""
    spatial, epilogue = find_spatial_axes(site, site.call.operands[0]), site.epilogue
    require(not any(axis.pools_phases for axis in spatial), "it pools or crops across phases")
    offsets = zip(*epilogue.taps.values(), strict=True)
    reaches = pad_to_3d([max(at.highest for at in each) for each in offsets][2:])
    # A reduction over the channels needs the columns to itself, and only a line can leave them.
    across = MULTIPLES[:1] if epilogue.pools else MULTIPLES
    others = MULTIPLES[:1] if epilogue.reduces_channels else across
    sides = map(_list_axes, spatial, reaches, (others, others, across))
    channels = library_calls.count_group_channels(site.call)
    smallest, *larger = (Patching(axes, *channels) for axes in itertools.product(*sides))
    fitting = [smallest, *(each for each in larger if each.columns <= max_columns)]
    return min(fitting, key=lambda each: each.estimate_cost(max_columns))


def _list_axes(spatial: SpatialAxis, reach: int, multiples: Sequence[int]) -> Iterator[PatchAxis]:
    phases = spatial.phase.extent
    for multiple in (each for each in multiples if each == 1 or each < spatial.outputs.extent):
        # A transposed convolution's window may be shorter if a patch starts where its taps do.
        shifts = (0, spatial.padding % phases)
        options = (PatchAxis(spatial, multiple * phases, reach, shift) for shift in shifts)
        yield min(options, key=lambda axis: len(axis.window))


def _round_up(number: int, multiple: int) -> int:
    return multiple * cdiv(number, multiple)

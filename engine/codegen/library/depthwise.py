"""Depthwise convolutions over channels-last images, by a window that slides down each strip.

A thread keeps its channels' weights in registers, with the sums of every output row that the
window is part of. So it loads an input once, and nearly all else that it does is a multiply-add.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from kernelopt.engine.codegen.emit.builder import WARP_SIZE, PlanBuilder
from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import Axis, Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import apply_strides, cdiv, extent, unflatten
from kernelopt.engine.codegen.ir.values import TRUE, Load
from kernelopt.engine.codegen.library import packing
from kernelopt.engine.codegen.library.batch import count_blocks, count_points
from kernelopt.engine.codegen.library.call_site import CallSite, read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.spatial_axes import SpatialAxis, find_spatial_axes
from kernelopt.engine.codegen.library.template_calls import write_call
from kernelopt.engine.codegen.library.tile import TileKernel, make_tile_value, substitute_result
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.tidy import Caption
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Region

CAPTION = Caption("depthwise", "Computes a depthwise convolution, sliding down strips of columns.")
VECTORS = (1, 2, 4)
MAX_WIDTH = 8
MAX_VALUES = 200  # that a thread holds: more would spill
WARPS = 4
ENOUGH_THREADS = 65536


@dataclass(frozen=True)
class StripConfig:
    """A thread computes this many neighboring channels, columns and rows."""

    vector: int
    width: int
    height: int


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    call, source = site.call, site.call.operands[0]
    is_depthwise = library_calls.count_group_channels(call) == (1, 1)
    require(is_depthwise and len(source.shape) == 4, "it is no depthwise convolution of images")
    is_channels_last = source.stride[1] == 1 and site.epilogue.stores_channels_last
    require(is_channels_last, "its images are not channels-last")
    is_plain = not call.keywords["transposed"] and {*call.keywords["dilation"]} == {1}
    require(is_plain, "it is transposed or dilated")
    require(site.uses_whole_result and site.epilogue.is_pointwise, "it is pooled or cropped")
    strips = Strips(site)
    require(configs := strips.list_configs(), "its window does not fit in registers")
    yield from map(strips.make_choice, configs)
    with ignoring("a sliding window on the model's own weights", Unsupported):
        yield from map(Strips(site, unpacked_weights=True).make_choice, configs)


class Strips:
    """This writes the launches for one call site, with any config."""

    def __init__(self, site: CallSite, *, unpacked_weights: bool = False) -> None:
        self._site, self._source = site, site.call.operands[0]
        self._is_unpacked = unpacked_weights
        self._image, self._channel = site.epilogue.axes[:2]
        _, self._down, self._across = find_spatial_axes(site, self._source)
        require(self._down.padding < self._down.kernel, "some of its rows are all padding")
        self._depth = cdiv(self._down.kernel, self._down.stride)  # rows of sums

    def list_configs(self) -> list[StripConfig]:
        """Return the widest strip that fits for each vector, cut short enough to fill the GPU."""
        configs, rows = [], self._down.axis.extent
        for vector in (2, 1, 4):
            fitting = (StripConfig(vector, width, rows) for width in self._list_widths())
            if config := next(filter(self._fits, fitting), None):
                threads = cdiv(extent(self._list_lanes(config)), vector)
                cuts = max(1, min(cdiv(ENOUGH_THREADS, threads), rows // self._depth))
                configs.append(replace(config, height=cdiv(rows, cuts)))
        return configs

    def _list_widths(self) -> list[int]:
        """Return the widths that cut a row most evenly, widest first."""
        columns = self._across.axis.extent
        widths = {cdiv(columns, cdiv(columns, width)) for width in range(1, MAX_WIDTH + 1)}
        return sorted(widths, reverse=True)

    def _list_neighbors(self, config: StripConfig) -> Iterator[StripConfig]:
        rows = self._down.axis.extent
        widths = sorted(self._list_widths(), key=lambda width: abs(width - config.width))
        for vector in (config.vector // 2, config.vector * 2):
            yield replace(config, vector=vector)
        for width in {*widths[1:3], cdiv(config.width, 2)}:
            yield replace(config, width=width)
        for height in (cdiv(config.height, 2), min(rows, config.height * 2)):
            yield replace(config, height=height)

    def _fits(self, config: StripConfig) -> bool:
        taps, sums = self._down.kernel * self._across.kernel, self._depth * config.width
        loaded = self._down.stride * _count_inputs(self._across, config.width)
        is_whole = config.vector in VECTORS and self._channel.extent % config.vector == 0
        is_within = 0 < config.width <= self._across.axis.extent and config.height > 0
        return is_whole and is_within and config.vector * (taps + sums + 2 * loaded) <= MAX_VALUES

    def _list_lanes(self, config: StripConfig) -> tuple[Axis, Axis, Axis]:
        strip = Axis("strip", cdiv(self._across.axis.extent, config.width))
        return self._channel, strip, self._image

    def make_choice(self, config: StripConfig) -> Choice:
        require(self._fits(config), "a strip of that size does not fit")
        builder, lanes = PlanBuilder(self._site.region), self._list_lanes(config)
        require(extent(lanes) <= MAX_INT32_OFFSET, "it has too many strips")
        call, parameters = self._site.call, self._site.parameters
        if self._is_unpacked:
            parameters = parameters | {"unpacked_weights": True}
        weights = packing.prepare_weights(
            builder, call, packing.ONE_BY_ONE, in_tf32=False, unpacked=self._is_unpacked
        )
        tile, cuts = TileKernel(builder), cdiv(self._down.axis.extent, config.height)
        tile.write(
            f"lane_tile = tl.program_id(0) // {cuts}",
            f"first = tl.program_id(0) % {cuts} * {config.height}",
            f"steps = tl.minimum({self._down.axis.extent} - first, {config.height})",
        )
        self._write_lanes(tile, config, weights)
        self._write_loop(tile, config)
        block = WARPS * WARP_SIZE * config.vector
        programs = count_blocks(count_points(*lanes), block) * cuts
        tile.launch(CAPTION, {"LANE_BLOCK": block}, programs, WARPS)
        return Choice(
            builder.build(),
            "sliding-depthwise",
            parameters,
            asdict(config),
            lambda: map(self.make_choice, filter(self._fits, self._list_neighbors(config))),
            min_ms=library_calls.estimate_fp32_ms(call),
            configure=lambda stored: self.make_choice(StripConfig(**stored)),
            spares_a_launch=self._is_unpacked,
        )

    def _write_lanes(self, tile: TileKernel, config: StripConfig, weights: packing.Weights) -> None:
        """Write where each lane's strip starts, and load its weights."""
        channel, strip, image = lanes = self._list_lanes(config)
        at, across = unflatten(Axis("lanes", extent(lanes)).index, lanes), self._across
        left = strip.index * (config.width * across.stride) - across.padding
        start = apply_strides((image, channel), self._source.stride[:2])
        start += left * across.memory_stride
        source = tile.name_pointer(self._source.buffer, "source")
        first = tile.name_pointer(weights.buffer, weights.name)
        first += f" + lanes % {channel.extent}" + f" * {weights.group}" * (weights.group != 1)
        tile.write(
            "lanes = lane_tile * LANE_BLOCK + tl.arange(0, LANE_BLOCK)",
            f"has_lane = lanes < {count_points(*lanes)}",
        )
        tile.write(
            f"left = {tile.write_index(left.substitute(at))}",
            f"strip = {source} + ({tile.write_index(start.substitute(at))})",
            f"taps = load_taps({first}, {self._down.kernel * across.kernel}, {weights.tap})",
            f"sums = make_sums(lanes, {self._depth * config.width})",
        )

    def _write_loop(self, tile: TileKernel, config: StripConfig) -> None:
        down, across, lag = self._down, self._across, self._depth - 1
        last_left = self._list_lanes(config)[1].highest * config.width * across.stride
        step = {"STEP": (down.stride, _count_inputs(across, config.width))}
        geometry = step | {
            "SOURCE": (across.length, down.memory_stride, across.memory_stride),
            "INNER": (across.padding, across.length + across.padding - last_left),
        }
        load = write_call("load_step", ["strip", "has_lane", "left", "top", "bottom"], geometry)
        window = step | {
            "WINDOW": (down.kernel, across.kernel, across.stride),
            "SUMS": (self._depth, config.width),
        }
        add_values = write_call("add_step", ["sums", "values", "taps"], window)
        add_padding = write_call("add_padding", ["sums", "taps"], window)
        # Steps of padding have loops of their own, since a branch would move every sum.
        tile.write(
            f"top = first * {down.stride} - {down.padding}",
            f"bottom = tl.minimum(top + (steps + {lag}) * {down.stride}, {down.length})",
            f"above = tl.maximum(-top, 0) // {down.stride}",
            f"below = first - {lag} + tl.cdiv(bottom - top, {down.stride})",
            f"top += above * {down.stride}",
            f"ahead = {load}",
        )
        if down.padding >= down.stride:
            with tile.nest("for _ in range(above)"):
                tile.write(f"sums = {add_padding}")
        with tile.nest(f"for row in range(first - {lag} + above, below)"):
            tile.write("values = ahead", f"top += {down.stride}", f"ahead = {load}")
            self._write_step(tile, config, add_values)
        if (down.axis.highest + lag) * down.stride - down.padding >= down.length:
            with tile.nest("for row in range(below, first + steps)"):
                self._write_step(tile, config, add_padding)

    def _write_step(self, tile: TileKernel, config: StripConfig, added: str) -> None:
        tile.write(f"sums = {added}")
        with tile.nest("if row >= first"):
            tile.bind("row", [self._down.axis])
            tile.finish(self._make_stage(config), {"lane": self._list_lanes(config)})

    def _make_stage(self, config: StripConfig) -> Stage:
        """Return the epilogue for one row of each strip."""
        lanes, biases = self._list_lanes(config), self._site.call.operands[2:]
        terms = [Load(it.buffer, self._channel.index * it.stride[0], TRUE, "0.0") for it in biases]

        def finish_column(column: int) -> Stage:
            result = make_tile_value(f"sums[{column}]", lanes)
            stage = substitute_result(self._site.epilogue, lambda _: result, *terms)
            return rewrites.cover(stage, self._across.axis, lanes[1].index * config.width + column)

        return Stage(tuple(s for at in range(config.width) for s in finish_column(at).stores))


def _count_inputs(axis: SpatialAxis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + axis.kernel

"""Convolutions of up to three axes, transposed or not, with their epilogues."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kernelopt.engine import products
from kernelopt.engine.compete.assembly import Assembly, Offer, block_for, call, cdiv
from kernelopt.engine.compete.blocks import Blocks
from kernelopt.engine.compete.surroundings import Surroundings
from kernelopt.engine.compete.tile import Lanes, Tile, computed, placed, with_result
from kernelopt.engine.loops.index import Axis, extent, unflattened
from kernelopt.engine.loops.values import (
    AND,
    TRUE,
    Load,
    Stage,
    Unsupported,
    Value,
    not_negative,
    op,
)
from kernelopt.engine.plan import Library

Method = Literal["direct", "tf32", "ieee", "native"]

LONGEST_DIRECT_SUM = 200
LONGEST_UNROLLED_ROW = 31
LONGEST_EXACT_DOT = 600  # past it, a library that sums in fp32 is out of reach
LEAST_DOT_OUTPUTS = 4
LARGE_IMAGE = 2048  # pixels: tiles then stay within one image, and need no division for it


class Packing(NamedTuple):
    """What shares one dot."""

    fold: int  # neighbouring taps
    chunk: int  # inputs
    depth: int  # at least their product


# A tile's rows are pixels and its columns channels. A dot's depth counts 32-bit words.
DOT_CONFIGS = (
    Blocks(128, 64, 32, 4, 3),
    Blocks(64, 128, 32, 4, 3),
    Blocks(128, 128, 32, 8, 3),
    Blocks(256, 32, 32, 8, 3),
)
DEPTHWISE_CONFIGS = (
    Blocks(512, 1, 1, 4, 1),
    Blocks(256, 1, 1, 4, 1),
    Blocks(128, 1, 1, 4, 1),
    Blocks(128, 8, 1, 4, 1),
)
CHANNELS_LAST_CONFIGS = (
    Blocks(16, 64, 1, 4, 1),
    Blocks(64, 64, 1, 4, 1),
    Blocks(64, 32, 1, 4, 1),
    Blocks(16, 256, 1, 8, 1),
)
SHARED_INPUT_CONFIGS = (
    Blocks(512, 8, 1, 4, 1),
    Blocks(256, 16, 1, 4, 1),
    Blocks(128, 16, 1, 4, 1),
    Blocks(128, 32, 1, 4, 1),
)


@dataclass(frozen=True)
class Span:
    """One spatial axis. A transposed convolution's outputs are computed phase by phase, since
    those that lie a stride apart share their taps."""

    axis: Axis  # of the epilogue
    pooled: int = 1  # its step through the result
    length: int = 1  # of the input
    memory_stride: int = 0
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    is_transposed: bool = False

    @property
    def phase(self) -> Axis:
        return Axis(f"{self.axis.name}phase", self.stride if self.is_transposed else 1)

    @property
    def turns(self) -> Axis:
        return Axis(f"{self.axis.name}turn", cdiv(self.axis.extent, self.phase.extent))

    @property
    def skip(self) -> int:
        """From one tap that meets the input to the next."""
        return self.phase.extent // math.gcd(self.phase.extent, self.dilation)

    @property
    def delta(self) -> int:
        """How far the input moves between those taps."""
        return -self.dilation * self.skip // self.stride if self.is_transposed else self.dilation

    @property
    def scale(self) -> int:
        """How far the input moves with each output of a phase."""
        return 1 if self.is_transposed else self.stride

    @property
    def is_padded(self) -> bool:
        is_one_to_one = self.kernel * self.stride * self.dilation == 1
        return self.padding > 0 or (self.is_transposed and not is_one_to_one)

    def first_tap(self, phase: int) -> tuple[int, int]:
        """The first tap that meets the input in that phase, and where it does so at turn 0."""
        if not self.is_transposed:
            return 0, -self.padding
        for tap in range(self.kernel):
            place, is_between = divmod(phase + self.padding - tap * self.dilation, self.stride)
            if not is_between:
                return tap, place
        return self.kernel, 0


def offers(around: Surroundings) -> Iterator[Offer]:
    for method in _methods(around.call):
        # Libraries differ in whether padding turns an infinite weight into NaN. Gate 2 will tell.
        has_choice = method == "direct" and any(span.is_padded for span in _spans(around))
        for skips in (True, False) if has_choice else (False,):
            for config in _configs(around.call, method):
                held = config.holding(len(around.epilogue.taps))
                yield Convolution(around, method, held, skips_padding=skips).offer()


def _methods(library: Library) -> Iterator[Method]:
    (source, weight), groups = library.operands[:2], library.keywords["groups"]
    inputs, outputs = source.shape[1] // groups, library.result.shape[1] // groups
    depth, is_fp32 = products.depth(library), library.result.dtype == "float32"
    if outputs >= LEAST_DOT_OUTPUTS and inputs > 1:
        if not is_fp32:
            yield "native"
        if library.allows_tf32:
            yield "tf32"
        if is_fp32 and depth <= LONGEST_EXACT_DOT:
            yield "ieee"
    if (depth <= LONGEST_DIRECT_SUM or inputs == 1) and weight.shape[-1] <= LONGEST_UNROLLED_ROW:
        yield "direct"


def _configs(library: Library, method: Method) -> tuple[Blocks, ...]:
    source = library.operands[0]
    if method != "direct":
        return DOT_CONFIGS
    if source.stride[1] == 1 and library.result.shape[1] > 1:
        return CHANNELS_LAST_CONFIGS
    is_depthwise = source.shape[1] == library.keywords["groups"]
    return DEPTHWISE_CONFIGS if is_depthwise else SHARED_INPUT_CONFIGS


class Convolution:
    def __init__(
        self, around: Surroundings, method: Method, config: Blocks, *, skips_padding: bool
    ) -> None:
        self._skips_padding = skips_padding
        self._around, self._method, self._assembly = around, method, Assembly(around.region)
        library, epilogue = around.call, around.epilogue
        self._source, self._weight = library.operands[:2]
        self._spans = _spans(around)
        image, channel = epilogue.axes[:2]
        groups = self._groups = library.keywords["groups"]
        self._inputs, self._outputs = self._source.shape[1] // groups, channel.extent // groups
        # A direct tile of a depthwise convolution spans groups. All others stay within one.
        self._spans_groups = method == "direct" and self._outputs < LEAST_DOT_OUTPUTS
        self._group = Axis("group", 1 if self._spans_groups else groups)
        self._channels = Axis("channel", channel.extent // self._group.extent)
        self._pixels = [span.turns for span in reversed(self._spans)]
        self._images = [image] if extent(self._pixels) >= LARGE_IMAGE else []
        self._pixels += [] if self._images else [image]
        if extent(self._pixels) < 2:
            raise Unsupported("it has one pixel")
        least = 1 if method == "direct" else 16
        self._config = replace(
            config,
            rows=block_for(extent(self._pixels), least, config.rows),
            columns=block_for(self._channels.extent, least, config.columns),
            stages=1 if method == "direct" else config.stages,
        )
        self._tile = Tile(self._assembly)

    def offer(self) -> Offer:
        tile, epilogue = self._tile, self._around.epilogue
        programs = self._enter()
        template, operands, constants = self._direct() if self._method == "direct" else self._dots()
        constants |= self._geometry()
        store = epilogue.stage.stores[0].index
        stores_pixels_last = abs(store.stride(epilogue.axes[1])) != 1
        everything = [*self._pixels, self._channels]

        def result(tap: tuple[int, ...]) -> Value:
            text = call(template, [*self._window(tap), *operands], constants)
            return computed(f"{text}.T" if stores_pixels_last else text, everything)

        sides = (
            Lanes("pixel", tuple(self._pixels), "pixel_tile * PIXEL_BLOCK", "PIXEL_BLOCK"),
            Lanes("channel", (self._channels,), "channel_tile * CHANNEL_BLOCK", "CHANNEL_BLOCK"),
        )
        tile.finish(self._stage(result), sides[::-1] if stores_pixels_last else sides)
        config = self._config
        blocks = {"PIXEL_BLOCK": config.rows, "CHANNEL_BLOCK": config.columns}
        tile.launch("convolution", blocks, programs, config.warps, config.stages)
        how = "tap by tap" if self._method == "direct" else "as a matmul over its windows"
        if self._skips_padding:
            how += ", skipping the padding"
        if self._method == "tf32":
            how += " in TF32, which the baseline allows"
        tiles = f"{config.rows} pixels x {config.columns} channels, {config.launch}"
        about = f"convolution {how}{self._around.described}, launched with {tiles}"
        return Offer(about, self._assembly.plan(), self._neighbours)

    def _neighbours(self) -> Iterator[Offer]:
        around, method = self._around, self._method
        for near in self._config.neighbours():
            yield Convolution(around, method, near, skips_padding=self._skips_padding).offer()

    def _stage(self, result: Callable[[tuple[int, ...]], Value]) -> Stage:
        epilogue, biases = self._around.epilogue, self._around.call.operands[2:]
        channel = epilogue.axes[1]
        terms = (Load(bias.buffer, channel.index * bias.stride[0], TRUE, "0.0") for bias in biases)
        places = {channel: self._group.index * self._channels.extent + self._channels.index}
        valid = TRUE
        for span in self._spans:
            places[span.axis] = span.turns.index * span.phase.extent + span.phase.index
            valid = op(AND, valid, not_negative(places[span.axis] * -1 + span.axis.highest))
        return placed(with_result(epilogue, result, next(terms, None)), places, valid)

    def _enter(self) -> int:
        """Writes where this program's tile lies, and gives the number of programs."""
        tile, pixels, channels = self._tile, extent(self._pixels), self._channels.extent
        # Programs that read the same pixels, or write the same lines, run side by side.
        inner = [*(span.phase for span in reversed(self._spans)), self._group]
        channel_tiles = f"tl.cdiv({channels}, CHANNEL_BLOCK)"
        pixel_tiles = f"tl.cdiv({pixels}, PIXEL_BLOCK)"
        tile.write(
            f"channel_tile = tl.program_id(0) % {channel_tiles}",
            f"rest = tl.program_id(0) // {channel_tiles}",
        )
        if extent(inner) > 1:
            tile.write(f"kind = rest % {extent(inner)}", f"rest //= {extent(inner)}")
        tile.write(f"pixel_tile = rest % {pixel_tiles}")
        if self._images:
            tile.write(f"image = rest // {pixel_tiles}")
        tile.bind("kind", inner)
        tile.bind("image", self._images)
        tile.write(
            "pixels = pixel_tile * PIXEL_BLOCK + tl.arange(0, PIXEL_BLOCK)",
            "channels = channel_tile * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)",
            f"has_pixel = pixels < {pixels}",
        )
        self._write_windows()
        tiles = cdiv(channels, self._config.columns) * cdiv(pixels, self._config.rows)
        return tiles * extent([*inner, *self._images])

    def _write_windows(self) -> None:
        """Each pixel's first tap: its place on every axis, and a pointer to it."""
        tile, source, image = self._tile, self._source, self._around.epilogue.axes[0]
        at = unflattened(Axis("pixels", extent(self._pixels)).index, self._pixels)
        start = image.index * source.stride[0] + self._group.index * self._inputs * source.stride[1]
        shifts = []
        for number, span in enumerate(self._spans):
            origin = span.turns.index * span.scale * span.pooled
            taps, places = zip(*map(span.first_tap, range(span.phase.extent)), strict=True)
            if span.phase.extent == 1:
                origin += places[0]
            else:
                tile.write(f"first{number} = {self._by_phase(span, taps)}")
                tile.write(f"place{number} = {self._by_phase(span, places)}")
                shifts.append(f" + place{number} * {span.memory_stride}")
            start += origin * span.memory_stride
            if origin.terms:
                text = tile.integer(origin.substituted(at))
            else:  # the templates need a vector
                text = f"0 * pixels + {origin.constant}"
            if span.phase.extent > 1:
                text += f" + place{number}"
            tile.write(f"origin{number} = {text}")
        offsets = tile.integer(start.substituted(at))
        tile.write(
            f"windows = {tile.pointer(source.buffer, 'source')} + ({offsets}{''.join(shifts)})"
        )

    def _by_phase(self, span: Span, table: tuple[int, ...]) -> str:
        phase, text = self._tile.integer(span.phase.index), str(table[-1])
        for at, entry in reversed([*enumerate(table[:-1])]):
            text = f"tl.where({phase} == {at}, {entry}, {text})"
        return text

    def _window(self, tap: tuple[int, ...]) -> list[str]:
        """The arguments that place one of a pooling window's convolutions."""
        shift, origins, firsts = 0, [], []
        for number, (span, at) in enumerate(zip(self._spans, _on_three_axes(tap[2:]), strict=True)):
            shift += at * span.scale * span.memory_stride
            origins.append(_plus(f"origin{number}", at * span.scale))
            firsts.append(f"first{number}" if span.phase.extent > 1 else "0")
        tuples = [f"({', '.join(each)})" for each in (origins, firsts)]
        return [_plus("windows", shift), "has_pixel", *tuples]

    def _geometry(self) -> dict[str, object]:
        spans = self._spans
        return {
            "INPUTS": self._inputs,
            "INPUT_STRIDE": self._source.stride[1],
            "LENGTHS": tuple(span.length for span in spans),
            "STRIDES": tuple(span.memory_stride for span in spans),
            "KERNEL": tuple(span.kernel for span in spans),
            "SKIPS": tuple(span.skip for span in spans),
            "DELTAS": tuple(span.delta for span in spans),
            "PADDED": tuple(span.is_padded for span in spans),
            "PIXELS_LAST": self._source.stride[1] != 1,
        }

    @property
    def _weight_strides(self) -> tuple[int, ...]:
        """Of the group, the output, the input and the three axes of taps."""
        first, second, *taps = self._weight.stride
        if self._around.call.keywords["transposed"]:
            return (first * self._inputs, second, first, *_on_three_axes(taps))
        return (first * self._outputs, first, second, *_on_three_axes(taps))

    def _direct(self) -> tuple[str, list[str], dict[str, object]]:
        tile, lanes = self._tile, Axis("channels", self._channels.extent).index
        channel = self._group.index * self._channels.extent + lanes
        tile.write(f"has_channel = channels < {self._channels.extent}")
        operands = ["tl.zeros([1], tl.int32)", "tl.full([1], True, tl.int1)"]
        if self._spans_groups and (group := channel // self._outputs).terms:
            operands = [tile.integer(group * self._inputs * self._source.stride[1]), "has_channel"]
        groups, outputs, strides = self._groups, self._outputs, self._weight_strides
        if outputs == 1:  # as one group, so that a tap's weights lie side by side
            groups, outputs, strides = 1, groups, (0, strides[0], *strides[2:])
        packed = self._pack(groups, outputs, strides, Packing(1, 1, 1))
        each_group = math.prod(self._weight.shape) // groups
        offsets = channel // outputs * each_group + channel % outputs
        as_vector = "" if lanes.terms else " + channels"  # a lone channel's offset is a scalar
        weights = f"{packed} + ({tile.integer(offsets)}{as_vector})"
        constants: dict[str, object] = {"OUTPUTS": outputs, "SKIPS_PADDING": self._skips_padding}
        return "convolve_directly", [*operands, weights, "has_channel"], constants

    def _dots(self) -> tuple[str, list[str], dict[str, object]]:
        fold, chunk, depth = packing = self._packing()
        packed = self._pack(self._groups, self._outputs, self._weight_strides, packing)
        sizes: dict[str, object] = {"OUTPUTS": self._outputs, "FOLD": fold, "CHUNK": chunk}
        sizes |= {"DEPTH_BLOCK": depth, "PRECISION": f'"{self._method}"'}
        operands = [packed, self._tile.integer(self._group.index), "channels"]
        return "convolve_by_dots", operands, sizes

    def _pack(self, groups: int, outputs: int, strides: tuple[int, ...], packing: Packing) -> str:
        """At every call, since the weights may have changed. Gives the tile's pointer to them."""
        (fold, chunk, depth), kernel = packing, tuple(span.kernel for span in self._spans)
        blocks = groups * math.prod(kernel) // fold * cdiv(self._inputs, chunk)
        packed = self._assembly.scratch(self._weight.dtype, blocks * outputs * depth)
        sizes = {"OUTPUTS": outputs, "INPUTS": self._inputs, "KERNEL": kernel, "STRIDES": strides}
        sizes |= {"FOLD": fold, "CHUNK": chunk, "DEPTH_BLOCK": depth}
        self._assembly.launch_template(
            "pack_weights",
            {"weights": self._weight.buffer, "packed": packed},
            sizes | {"IN_TF32": self._method == "tf32"},
            {},
            (blocks, cdiv(outputs, 16)),
            warps=4,
        )
        return self._tile.pointer(packed, "packed")

    def _packing(self) -> Packing:
        """The one with the least padding."""
        last = self._spans[-1]
        deepest = {"ieee": 16, "tf32": self._config.depth}.get(self._method, 2 * self._config.depth)
        depths = [depth for depth in (128, 64, 32, 16) if depth <= max(16, deepest)]
        folds = (1, last.kernel) if last.phase.extent == 1 else (1,)
        options = [
            Packing(fold, min(self._inputs, depth // fold), depth)
            for fold in folds
            for depth in depths
            if fold <= depth
        ]

        def padded_depth(packing: Packing) -> int:
            return last.kernel // packing.fold * cdiv(self._inputs, packing.chunk) * packing.depth

        return min(options, key=padded_depth)


def _plus(name: str, number: int) -> str:
    return f"{name} + {number}" if number else name


def _on_three_axes(numbers: Sequence[int]) -> tuple[int, ...]:
    """With zeros for the leading axes that a smaller convolution lacks."""
    return (0,) * (3 - len(numbers)) + tuple(numbers)


def _spans(around: Surroundings) -> list[Span]:
    library, epilogue = around.call, around.epilogue
    (source, weight), keywords = library.operands[:2], library.keywords
    rank, is_transposed = len(source.shape) - 2, bool(keywords["transposed"])

    def setting(name: str, axis: int) -> int:
        """One number may stand for every axis."""
        return int(keywords[name][axis % len(keywords[name])])

    spans = [
        Span(
            axis=epilogue.axes[2 + at],
            pooled=epilogue.steps[2 + at],
            length=source.shape[2 + at],
            memory_stride=source.stride[2 + at],
            kernel=weight.shape[2 + at],
            stride=setting("stride", at),
            padding=setting("padding", at),
            dilation=setting("dilation", at),
            is_transposed=is_transposed,
        )
        for at in range(rank)
    ]
    whole = [axis.extent for axis in epilogue.axes[:2]] == list(library.result.shape[:2])
    if not whole or (epilogue.pools and any(span.phase.extent > 1 for span in spans)):
        raise Unsupported("it pools over channels, or over the phases of a transposed convolution")
    reach = sum((n - 1) * step for n, step in zip(source.shape[1:], source.stride[1:], strict=True))
    pixels = math.prod(library.result.shape[2:])
    if max(reach, pixels, 16 * math.prod(weight.shape)) >= 2**30:
        raise Unsupported("one image needs 64-bit offsets")
    absent = [Span(Axis(f"none{at}", 1)) for at in range(3 - rank)]
    return [*absent, *spans]

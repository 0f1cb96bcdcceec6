"""Convolutions of up to three axes, transposed or not, with their epilogues."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kernelopt.engine.codegen.ir.index import Axis, extent, unflattened
from kernelopt.engine.codegen.ir.values import (
    AND,
    TRUE,
    Load,
    Stage,
    Unsupported,
    Value,
    not_negative,
    op,
)
from kernelopt.engine.codegen.library import packing
from kernelopt.engine.codegen.library.assembly import Assembly, Offer, block_for, call, cdiv
from kernelopt.engine.codegen.library.call_site import Surroundings
from kernelopt.engine.codegen.library.packing import ONE_BY_ONE
from kernelopt.engine.codegen.library.spatial_axes import Span, on_three_axes, spans_of
from kernelopt.engine.codegen.library.tile import Lanes, Tile, computed, placed, with_result
from kernelopt.engine.codegen.library.tile_config import ENOUGH_PROGRAMS, Blocks
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.plan import Library

Method = Literal["direct", "tf32", "ieee", "native"]
ON_TENSOR_CORES = ("tf32", "native")

LONGEST_DIRECT_SUM = 200
LONGEST_UNROLLED_ROW = 31
LONGEST_EXACT_DOT = 600  # past it, a library that sums in fp32 is out of reach
LEAST_DOT_OUTPUTS = 4
WORD_BYTES = 4
LARGE_IMAGE = 2048  # pixels: tiles then stay within one image, and need no division for it


# A tile's rows are pixels and its columns channels. A dot's depth counts 32-bit words.
DOT_CONFIGS = (
    Blocks(128, 128, 32, 4, 3),
    Blocks(256, 128, 32, 8, 3),
    Blocks(64, 128, 32, 4, 3),
    Blocks(64, 64, 32, 4, 3),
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
class Recipe:
    method: Method
    config: Blocks
    skips_padding: bool = False
    copies: bool = False  # the input, to a layout that the dots can read in whole vectors
    pairs: bool = False  # the last axis's two phases, in one tile

    def offer(self, around: Surroundings) -> Offer:
        return Convolution(around, self).offer()


def offers(around: Surroundings) -> Iterator[Offer]:
    library, source = around.call, around.call.operands[0]
    spans = spans_of(around, source)
    for method in _methods(library):
        variants: list[dict[str, Any]] = [{}]
        # Libraries differ in whether padding turns an infinite weight into NaN. Gate 2 will tell.
        if method == "direct" and any(span.is_padded for span in spans):
            variants.insert(0, {"skips_padding": True})
        elif method in ON_TENSOR_CORES and _may_gain_by_a_copy(library):
            variants.insert(0, {"copies": True})
        if spans[-1].phase.extent == 2 and not around.epilogue.stores_channels_last:
            variants += [{**each, "pairs": True} for each in variants]
        for variant, config in itertools.product(variants, _configs(around, method)):
            held = config.holding(len(around.epilogue.taps))
            with contextlib.suppress(Unsupported):  # a copy may be too large
                yield Recipe(method, held, **variant).offer(around)


def _may_gain_by_a_copy(library: Library) -> bool:
    source, weight = library.operands[:2]
    return packing.has_dense_planes(source) and math.prod(weight.shape[2:]) > 1


def _methods(library: Library) -> Iterator[Method]:
    weight, (inputs, outputs) = library.operands[1], library_calls.count_group_channels(library)
    depth, is_fp32 = library_calls.get_reduction_length(library), library.result.dtype == "float32"
    if outputs >= LEAST_DOT_OUTPUTS and inputs > 1:
        if not is_fp32:
            yield "native"
        if library.allows_tf32:
            yield "tf32"
        if is_fp32 and depth <= LONGEST_EXACT_DOT:
            yield "ieee"
    if (depth <= LONGEST_DIRECT_SUM or inputs == 1) and weight.shape[-1] <= LONGEST_UNROLLED_ROW:
        yield "direct"


def _configs(around: Surroundings, method: Method) -> Sequence[Blocks]:
    library, source = around.call, around.call.operands[0]
    if method != "direct":
        outputs = extent(around.epilogue.axes)
        filling = [c for c in DOT_CONFIGS if outputs >= ENOUGH_PROGRAMS * c.rows * c.columns]
        return filling or DOT_CONFIGS[-1:]
    if source.stride[1] == 1 and library.result.shape[1] > 1:
        return CHANNELS_LAST_CONFIGS
    is_depthwise = source.shape[1] == library.keywords["groups"]
    return DEPTHWISE_CONFIGS if is_depthwise else SHARED_INPUT_CONFIGS


class Convolution:
    def __init__(self, around: Surroundings, recipe: Recipe) -> None:
        self._around, self._assembly = around, Assembly(around.region)
        library, method, config = around.call, recipe.method, recipe.config
        self._source = library.operands[0]
        if recipe.copies:
            self._source = packing.pack_input(self._assembly, library, in_tf32=method == "tf32")
        self._spans = spans_of(around, self._source)
        # Two phases in one tile fill whole lines, where each alone writes every other element.
        self._paired = [self._spans[-1].phase] if recipe.pairs else []
        image, channel = around.epilogue.axes[:2]
        groups = library.keywords["groups"]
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
        phases = extent(self._paired)
        fitted = replace(
            config,
            rows=phases * block_for(extent(self._pixels), least, config.rows // phases),
            columns=block_for(self._channels.extent, least, config.columns),
            stages=1 if method == "direct" else config.stages,
        )
        self._recipe = replace(recipe, config=fitted)
        self._tile = Tile(self._assembly)

    def offer(self) -> Offer:
        tile, recipe, config = self._tile, self._recipe, self._recipe.config
        programs, is_direct = self._enter(), recipe.method == "direct"
        template, operands, constants = self._direct() if is_direct else self._dots()
        constants = self._geometry() | constants
        pixels = (*self._paired, *self._pixels)
        stores_pixels_last = not self._around.epilogue.stores_channels_last

        def result(tap: tuple[int, ...]) -> Value:
            windows = (self._window(tap, phase) for phase in range(extent(self._paired)))
            texts = [call(template, [*window, *operands], constants) for window in windows]
            if self._paired:
                text = "tl.interleave({}.T, {}.T)".format(*texts) + ".T" * (not stores_pixels_last)
            else:
                text = texts[0] + ".T" * stores_pixels_last
            return computed(text, [*pixels, self._channels])

        sides = (
            Lanes("pixel", pixels, "pixel_tile * PIXEL_BLOCK", "PIXEL_BLOCK"),
            Lanes("channel", (self._channels,), "channel_tile * CHANNEL_BLOCK", "CHANNEL_BLOCK"),
        )
        tile.finish(self._stage(result), sides[::-1] if stores_pixels_last else sides)
        blocks = {"PIXEL_BLOCK": config.rows, "CHANNEL_BLOCK": config.columns}
        tile.launch("convolution", blocks, programs, config.warps, config.stages)
        least_ms = (
            0.0
            if recipe.method in ON_TENSOR_CORES
            else library_calls.estimate_fp32_ms(self._around.call)
        )
        return Offer(
            self._description(),
            self._assembly.plan(),
            self._neighbours,
            recipe.offer,
            least_ms,
            shared_bytes=config.shared_bytes(WORD_BYTES),
            smaller=lambda: replace(recipe, config=config.shrink()).offer(self._around),
        )

    def _description(self) -> str:
        recipe, config = self._recipe, self._recipe.config
        how = "tap by tap" if recipe.method == "direct" else "as a matmul over its windows"
        if recipe.skips_padding:
            how += ", skipping the padding"
        if recipe.method == "tf32":
            how += " in TF32, which the baseline allows"
        if recipe.copies:
            how += ", on its own channels-last copy"
        if recipe.pairs:
            how += ", two phases to a tile"
        tiles = f"{config.rows} pixels x {config.columns} channels, {config.launch}"
        return f"convolution {how}{self._around.described}, launched with {tiles}"

    def _neighbours(self) -> Iterator[Offer]:
        for near in self._recipe.config.neighbours():
            yield replace(self._recipe, config=near).offer(self._around)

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
        phases = [span.phase for span in reversed(self._spans) if span.phase not in self._paired]
        inner, config, paired = [*phases, self._group], self._recipe.config, extent(self._paired)
        block = f"PIXEL_BLOCK // {paired}" if self._paired else "PIXEL_BLOCK"
        channel_tiles = f"tl.cdiv({channels}, CHANNEL_BLOCK)"
        pixel_tiles = f"tl.cdiv({paired * pixels}, PIXEL_BLOCK)"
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
            f"pixels = pixel_tile * {block} + tl.arange(0, {block})",
            "channels = channel_tile * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)",
            f"has_pixel = pixels < {pixels}",
        )
        self._write_windows()
        tiles = cdiv(channels, config.columns) * cdiv(paired * pixels, config.rows)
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
            if self._knows_phase(span):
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
            if not self._knows_phase(span):
                text += f" + place{number}"
            tile.write(f"origin{number} = {text}")
        offsets = tile.integer(start.substituted(at))
        tile.write(
            f"windows = {tile.pointer(source.buffer, 'source')} + ({offsets}{''.join(shifts)})"
        )

    def _knows_phase(self, span: Span) -> bool:
        """Otherwise each program works its own out."""
        return span.phase.extent == 1 or span.phase in self._paired

    def _by_phase(self, span: Span, table: tuple[int, ...]) -> str:
        phase, text = self._tile.integer(span.phase.index), str(table[-1])
        for at, entry in reversed([*enumerate(table[:-1])]):
            text = f"tl.where({phase} == {at}, {entry}, {text})"
        return text

    def _window(self, tap: tuple[int, ...], phase: int) -> list[str]:
        """The arguments that place one of a pooling window's convolutions, or of a pair's."""
        shift, origins, firsts = 0, [], []
        for number, (span, at) in enumerate(zip(self._spans, on_three_axes(tap[2:]), strict=True)):
            first, place = span.first_tap(phase if span.phase in self._paired else 0)
            step = at * span.scale + place - span.first_tap(0)[1]
            shift += step * span.memory_stride
            origins.append(_plus(f"origin{number}", step))
            firsts.append(str(first) if self._knows_phase(span) else f"first{number}")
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

    def _direct(self) -> tuple[str, list[str], dict[str, object]]:
        tile, lanes = self._tile, Axis("channels", self._channels.extent).index
        channel = self._group.index * self._channels.extent + lanes
        tile.write(f"has_channel = channels < {self._channels.extent}")
        operands = ["tl.zeros([1], tl.int32)", "tl.full([1], True, tl.int1)"]
        if self._spans_groups and (group := channel // self._outputs).terms:
            operands = [tile.integer(group * self._inputs * self._source.stride[1]), "has_channel"]
        library = self._around.call
        packed = tile.pointer(packing.pack_weights(self._assembly, library, ONE_BY_ONE), "packed")
        outputs = self._outputs if self._outputs > 1 else library.result.shape[1]
        each_group = outputs * library_calls.get_reduction_length(library)
        offsets = channel // outputs * each_group + channel % outputs
        as_vector = "" if lanes.terms else " + channels"  # a lone channel's offset is a scalar
        weights = f"{packed} + ({tile.integer(offsets)}{as_vector})"
        skips = self._recipe.skips_padding
        constants: dict[str, object] = {"OUTPUTS": outputs, "SKIPS_PADDING": skips}
        return "convolve_directly", [*operands, weights, "has_channel"], constants

    def _dots(self) -> tuple[str, list[str], dict[str, object]]:
        recipe, tile, is_last = self._recipe, self._tile, self._source.stride[1] == 1
        words = recipe.config.depth
        deepest = {"ieee": 16, "tf32": words}.get(recipe.method, 2 * words)
        chosen = packing.tightest(self._inputs, self._spans[-1], deepest, in_vectors=is_last)
        library, in_tf32 = self._around.call, recipe.method == "tf32"
        packed = packing.pack_weights(self._assembly, library, chosen, in_tf32=in_tf32)
        # A chunk that holds only a copy's padding has no weights.
        unpadded, _ = library_calls.count_group_channels(library)
        chunks = cdiv(unpadded, chosen.chunk)
        sizes = {"OUTPUTS": self._outputs, "FOLD": chosen.fold, "CHUNK": chosen.chunk}
        constants: dict[str, object] = {**sizes, "DEPTH_BLOCK": chosen.depth}
        constants |= {"INPUTS": min(self._inputs, chunks * chosen.chunk)}
        constants |= {"PRECISION": f'"{recipe.method}"', "ROUNDS": in_tf32 and not recipe.copies}
        operands = [tile.pointer(packed, "packed"), tile.integer(self._group.index), "channels"]
        return "convolve_by_dots", operands, constants


def _plus(name: str, number: int) -> str:
    return f"{name} + {number}" if number else name

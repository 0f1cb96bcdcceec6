"""Convolutions of up to three axes, transposed or not, as implicit GEMMs or direct convolutions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent, unflatten
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Value, not_negative, op
from kernelopt.engine.codegen.library import packing
from kernelopt.engine.codegen.library.batch import Count, count_blocks, count_points
from kernelopt.engine.codegen.library.call_site import CallSite, read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.epilogue import Tap
from kernelopt.engine.codegen.library.partials import Partials
from kernelopt.engine.codegen.library.spatial_axes import SpatialAxis, find_spatial_axes
from kernelopt.engine.codegen.library.template_calls import write_call
from kernelopt.engine.codegen.library.tile import (
    TileKernel,
    make_tile_value,
    substitute_result,
    write_moving,
)
from kernelopt.engine.codegen.library.tile_config import (
    ENOUGH_PROGRAMS,
    MAX_BLOCK,
    TileConfig,
    choose_block,
)
from kernelopt.engine.codegen.tidy import Caption
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Library, Region

Method = Literal["direct", "tf32", "ieee", "native"]
ON_TENSOR_CORES = ("tf32", "native")
CAPTION = Caption("convolution", "Computes a convolution, one tile of its result in each program.")

MAX_DIRECT_K = 200
MAX_UNROLLED_TAPS = 31
MAX_IEEE_K = 600  # past it, a library that sums in fp32 is out of reach
MIN_DOT_OUTPUTS = 4
FULL_DOT = 16  # inputs and outputs, from which a 16-bit dot wastes nothing on padding
WORD_BYTES = 4
LARGE_IMAGE = 2048  # pixels: tiles then stay within one image, and need no division for it


# block_m counts pixels, block_n output channels, and block_k 32-bit words.
GEMM_CONFIGS = (
    TileConfig(128, 128, 32, 4, 3),
    TileConfig(256, 128, 32, 8, 3),
    TileConfig(64, 128, 32, 4, 3),
    TileConfig(64, 64, 32, 4, 3),
)
# A long sum with few results would leave most SMs idle, and the others waiting for each short dot.
DEEP_CONFIG, DEEP_K = TileConfig(32, 32, 128, 4, 3), 1024
DEPTHWISE_CONFIGS = (
    TileConfig(512, 1, 1, 4, 1),
    TileConfig(256, 1, 1, 4, 1),
    TileConfig(128, 1, 1, 4, 1),
    TileConfig(128, 8, 1, 4, 1),
)
CHANNELS_LAST_CONFIGS = (
    TileConfig(16, 64, 1, 4, 1),
    TileConfig(64, 64, 1, 4, 1),
    TileConfig(64, 32, 1, 4, 1),
    TileConfig(16, 256, 1, 8, 1),
)
SHARED_INPUT_CONFIGS = (
    TileConfig(512, 8, 1, 4, 1),
    TileConfig(256, 16, 1, 4, 1),
    TileConfig(128, 16, 1, 4, 1),
    TileConfig(128, 32, 1, 4, 1),
)


@dataclass(frozen=True)
class Variant:
    """A variant is a direct convolution, or an implicit GEMM in some precision, with options."""

    method: Method
    config: TileConfig
    skips_padding: bool = False
    packs_input: bool = False  # to a layout that the dots can read in whole vectors
    pairs_phases: bool = False  # the last axis's two phases, in one tile
    unpacked_weights: bool = False

    def make_choice(self, site: CallSite) -> Choice:
        return Convolution(site, self).make_choice()


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    library, source = site.call, site.call.operands[0]
    spatial = find_spatial_axes(site, source)
    methods = list(_list_methods(site))
    require(methods, "its sums are too long for any method at this precision")
    for method in methods:
        variants: list[dict[str, Any]] = [{}]
        # Libraries differ in whether padding turns an infinite weight into NaN. Gate 2 will tell.
        if method == "direct" and any(axis.is_padded for axis in spatial):
            variants.insert(0, {"skips_padding": True})
        elif method in ON_TENSOR_CORES and _may_gain_by_packing(library):
            variants.insert(0, {"packs_input": True})
        if spatial[-1].phase.extent == 2 and not site.epilogue.stores_channels_last:
            variants += [{**each, "pairs_phases": True} for each in variants]
        if method in ("direct", *ON_TENSOR_CORES) and not library.keywords["transposed"]:
            single = (each for each in variants if "packs_input" not in each)
            variants = [*variants, *({**each, "unpacked_weights": True} for each in single)]
        for variant, config in itertools.product(variants, _list_configs(site, method)):
            held = config.shrink_to_hold(site.epilogue.held_tiles, site.epilogue.min_channels)
            with ignoring(f"the {method} convolution with {variant}", Unsupported):
                yield Variant(method, held, **variant).make_choice(site)


def _may_gain_by_packing(library: Library) -> bool:
    source, weight = library.operands[:2]
    return packing.has_dense_planes(source) and math.prod(weight.shape[2:]) > 1


def _list_methods(site: CallSite) -> Iterator[Method]:
    library = site.call
    weight, (inputs, outputs) = library.operands[1], library_calls.count_group_channels(library)
    k, is_fp32 = library_calls.get_reduction_length(library), library.result.dtype == "float32"
    if outputs >= MIN_DOT_OUTPUTS and inputs > 1:
        if not is_fp32:
            yield "native"
        if site.region.uses_tf32:
            yield "tf32"
        if is_fp32 and k <= MAX_IEEE_K:
            yield "ieee"
    if (k <= MAX_DIRECT_K or inputs == 1) and weight.shape[-1] <= MAX_UNROLLED_TAPS:
        yield "direct"


def _list_configs(site: CallSite, method: Method) -> Sequence[TileConfig]:
    library, source = site.call, site.call.operands[0]
    if method != "direct":
        outputs = extent(site.epilogue.axes)
        filling = [c for c in GEMM_CONFIGS if outputs >= ENOUGH_PROGRAMS * c.block_m * c.block_n]
        is_deep = library_calls.get_reduction_length(library) >= DEEP_K
        return filling or [DEEP_CONFIG] * is_deep + [GEMM_CONFIGS[-1]]
    if source.stride[1] == 1 and library.result.shape[1] > 1:
        return CHANNELS_LAST_CONFIGS
    is_depthwise = source.shape[1] == library.keywords["groups"]
    return DEPTHWISE_CONFIGS if is_depthwise else SHARED_INPUT_CONFIGS


def place_epilogue(
    site: CallSite,
    result: Callable[[Tap], Value],
    channel: Index,
    places: Sequence[Index],
) -> Stage:
    """Return the epilogue at that channel and those three places, masked where they lie outside."""
    _, channels, *spatial = site.epilogue.axes
    biases = site.call.operands[2:]
    terms = (Load(bias.buffer, channels.index * bias.stride[0], TRUE, "0.0") for bias in biases)
    moved, valid = dict(zip(spatial, places[-len(spatial) :], strict=True)), TRUE
    for axis, place in moved.items():
        valid = op(Operator.AND, valid, not_negative(place))
        valid = op(Operator.AND, valid, not_negative(place * -1 + axis.highest))

    def mask_tail(old: Value, new: Value) -> Value:
        return new.add_mask(valid) if isinstance(new, Load) and new.axes & valid.axes else new

    stage = substitute_result(site.epilogue, result, next(terms, None))
    stage = stage.rewrite(mask_tail, lambda index: index.substitute({channels: channel, **moved}))
    return Stage(tuple(replace(store, mask=valid) for store in stage.stores))


class Convolution:
    """A convolution writes the launches of one variant at one call site."""

    def __init__(self, site: CallSite, variant: Variant) -> None:
        self._site, self._builder = site, PlanBuilder(site.region)
        library, method, config = site.call, variant.method, variant.config
        self._source, (image, channel) = library.operands[0], site.epilogue.axes[:2]
        if variant.packs_input:
            images, in_tf32 = count_points(image), method == "tf32"
            self._source = packing.pack_input(self._builder, library, images, in_tf32=in_tf32)
        self._spatial = find_spatial_axes(site, self._source)
        # Two phases in one tile fill whole lines, where each alone writes every other element.
        self._paired = [self._spatial[-1].phase] if variant.pairs_phases else []
        groups = library.keywords["groups"]
        self._inputs, self._outputs = self._source.shape[1] // groups, channel.extent // groups
        # A direct tile of a depthwise convolution spans groups. All others stay within one.
        self._spans_groups = method == "direct" and self._outputs < MIN_DOT_OUTPUTS
        self._group = Axis("group", 1 if self._spans_groups else groups)
        self._channels = Axis("channel", channel.extent // self._group.extent)
        self._pixels = [axis.outputs for axis in reversed(self._spatial)]
        is_apart = site.epilogue.merge or extent(self._pixels) >= LARGE_IMAGE
        self._images = [image] if is_apart else []
        self._pixels += [] if self._images else [image]
        require(extent(self._pixels) >= 2, "it has one pixel")
        require(
            extent([*self._paired, *self._pixels]) <= MAX_INT32_OFFSET, "it has too many pixels"
        )
        min_block = 1 if method == "direct" else 16
        phases = extent(self._paired)
        block_m = phases * choose_block(extent(self._pixels), min_block, config.block_m // phases)
        max_n = max(config.block_n, choose_block(site.epilogue.min_channels, 1, MAX_BLOCK))
        block_n = choose_block(self._channels.extent, min_block, max_n)
        stages = 1 if method == "direct" else config.num_stages
        fitted = replace(config, block_m=block_m, block_n=block_n, num_stages=stages)
        self._variant = replace(variant, config=fitted)
        self._tile = TileKernel(self._builder)

    def make_choice(self) -> Choice:
        tile, variant, config = self._tile, self._variant, self._variant.config
        programs, is_direct = self._enter(), variant.method == "direct"
        template, operands, constants = self._write_direct() if is_direct else self._write_gemm()
        pixels = (*self._paired, *self._pixels)
        # Only then has every tap the same number of dots.
        if variant.method in ON_TENSOR_CORES and all(it.period == 1 for it in self._spatial):
            tile.flatten_windows()
        stores_pixels_last = not self._site.epilogue.stores_channels_last

        def write_result(tap: Tap) -> Value:
            moving: list[Index] = []
            windows = (self._write_window(tap, at, moving) for at in range(extent(self._paired)))
            texts = [write_call(template, [*window, *operands], constants) for window in windows]
            if self._paired:
                text = "tl.interleave({}.T, {}.T)".format(*texts) + ".T" * (not stores_pixels_last)
            else:
                text = texts[0] + ".T" * stores_pixels_last
            return make_tile_value(text, [*pixels, self._channels], moving)

        sides = [("pixel", pixels), ("channel", (self._channels,))]
        channel = self._group.index * self._channels.extent + self._channels.index
        places = [it.outputs.index * it.phase.extent + it.phase.index for it in self._spatial]
        stage = place_epilogue(self._site, write_result, channel, places)
        partials = Partials(self._builder, pixels, self._bind_tiles())
        stage = Stage(tuple(map(partials.store, stage.stores)))
        tile.finish(stage, dict(sides[::-1] if stores_pixels_last else sides))
        blocks = {"PIXEL_BLOCK": config.block_m, "CHANNEL_BLOCK": config.block_n}
        tile.launch(CAPTION, blocks, programs, config.num_warps, config.num_stages)
        if merge := self._site.epilogue.merge:
            partials.merge(merge)
        library, flags = self._site.call, asdict(variant)
        del flags["method"], flags["config"]
        if not variant.unpacked_weights:  # stored recipes do not name it
            del flags["unpacked_weights"]
        precision = {} if is_direct else {"precision": variant.method}
        outruns_direct = variant.method == "native" and min(self._inputs, self._outputs) >= FULL_DOT

        def retile(other: TileConfig) -> Choice:
            return replace(variant, config=other).make_choice(self._site)

        return Choice(
            self._builder.build(),
            "direct-convolution" if is_direct else "implicit-gemm",
            self._site.parameters | precision | flags,
            asdict(config),
            lambda: map(retile, config.list_neighbors()),
            variant.make_choice,
            lambda: retile(config.shrink()),
            config.estimate_shared_bytes(WORD_BYTES),
            0.0 if variant.method in ON_TENSOR_CORES else library_calls.estimate_fp32_ms(library),
            configure=lambda stored: retile(TileConfig.read(stored)),
            supersedes="direct-convolution" if outruns_direct else "",
            spares_a_launch=variant.unpacked_weights,
        )

    def _enter(self) -> Count:
        """Write where this program's tile lies, and return the number of programs."""
        tile, pixels, channels = self._tile, count_points(*self._pixels), self._channels.extent
        # Programs that read the same pixels, or write the same lines, run side by side.
        phases = [axis.phase for axis in reversed(self._spatial) if axis.phase not in self._paired]
        inner, config, paired = [*phases, self._group], self._variant.config, extent(self._paired)
        block = f"PIXEL_BLOCK // {paired}" if self._paired else "PIXEL_BLOCK"
        channel_tiles = f"tl.cdiv({channels}, CHANNEL_BLOCK)"
        pixel_tiles = f"tl.cdiv({paired * pixels}, PIXEL_BLOCK)"
        tile.write(
            f"channel_tile = tl.program_id(0) % {channel_tiles}",
            f"rest = tl.program_id(0) // {channel_tiles}",
        )
        if extent(inner) > 1:
            tile.write(f"kind = rest % {extent(inner)}", f"rest //= {extent(inner)}")
        # A remainder would bound the pixels. LLVM then packs the masks' sums into pairs of 16 bits,
        # and ptxas 12.8 to 13.1 can drop their constants (triton-lang/triton#11581).
        if extent(self._images) > 1:  # or LLVM makes that remainder again
            tile.write(f"image = rest // {pixel_tiles}", f"rest -= image * {pixel_tiles}")
        tile.write("pixel_tile = rest")
        tile.bind("kind", inner)
        tile.bind("image", self._images)
        tile.write(
            f"pixels = pixel_tile * {block} + tl.arange(0, {block})",
            "channels = channel_tile * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)",
            f"has_pixel = pixels < {pixels}",
        )
        self._write_windows()
        tiles = cdiv(channels, config.block_n) * count_blocks(paired * pixels, config.block_m)
        return tiles * count_points(*inner, *self._images)

    def _bind_tiles(self) -> list[Axis]:
        """Return the axes that number the tiles of one image, at the same channels."""
        pixels = extent([*self._paired, *self._pixels])
        tiles = Axis("tiles", cdiv(pixels, self._variant.config.block_m))
        self._tile.bind("pixel_tile", [tiles])
        return [tiles, *(axis.phase for axis in self._spatial if axis.phase not in self._paired)]

    def _write_windows(self) -> None:
        """Write each pixel's first tap: its place on every axis, and a pointer to it."""
        tile, source, image = self._tile, self._source, self._site.epilogue.axes[0]
        at = unflatten(Axis("pixels", extent(self._pixels)).index, self._pixels)
        start = image.index * source.stride[0] + self._group.index * self._inputs * source.stride[1]
        shifts = []
        for number, axis in enumerate(self._spatial):
            origin = axis.outputs.index * axis.pitch
            taps, places = zip(*map(axis.find_first_tap, range(axis.phase.extent)), strict=True)
            if self._knows_phase(axis):
                origin += places[0]
            else:
                tile.write(f"first{number} = {self._select_by_phase(axis, taps)}")
                tile.write(f"place{number} = {self._select_by_phase(axis, places)}")
                shifts.append(f" + place{number} * {axis.memory_stride}")
            start += origin * axis.memory_stride
            if origin.terms:
                text = tile.write_index(origin.substitute(at))
            else:  # the templates need a vector
                text = f"0 * pixels + {origin.constant}"
            if not self._knows_phase(axis):
                text += f" + place{number}"
            tile.write(f"origin{number} = {text}")
        tile.write("origins = origin0, origin1, origin2")
        offsets = tile.write_index(start.substitute(at))
        pointer = tile.name_pointer(source.buffer, "source")
        tile.write(f"windows = {pointer} + ({offsets}{''.join(shifts)})")

    def _knows_phase(self, axis: SpatialAxis) -> bool:
        """Return whether the phase is a constant. Otherwise each program computes its own."""
        return axis.phase.extent == 1 or axis.phase in self._paired

    def _select_by_phase(self, axis: SpatialAxis, table: tuple[int, ...]) -> str:
        phase, text = self._tile.write_index(axis.phase.index), str(table[-1])
        for at, entry in reversed([*enumerate(table[:-1])]):
            text = f"tl.where({phase} == {at}, {entry}, {text})"
        return text

    def _write_window(self, tap: Tap, phase: int, moving: list[Index]) -> list[str]:
        """Return the arguments that place one convolution of a pooling window or of a pair."""
        shift, origins, firsts = Index(), [], []
        places = (Index(), Index(), *tap[2:])[-3:]
        for number, (axis, at) in enumerate(zip(self._spatial, places, strict=True)):
            first, step = axis.shift(at, phase if axis.phase in self._paired else 0)
            shift += step * axis.memory_stride
            origins.append(_write_offset(f"origin{number}", step, moving))
            is_known = self._knows_phase(axis)
            firsts.append(write_moving(first, moving) if is_known else f"first{number}")
        tuples = [f"({', '.join(each)})" for each in (origins, firsts)]
        tuples[0] = "origins" if "+" not in tuples[0] else tuples[0]
        return [_write_offset("windows", shift, moving), "has_pixel", *tuples]

    def _make_geometry(self, inputs: int) -> dict[str, object]:
        """Return the constants that both templates unpack."""
        lengths, strides, *taps = zip(
            *(
                (it.length, it.memory_stride, it.kernel, it.skip, it.delta, it.is_padded)
                for it in self._spatial
            ),
            strict=True,
        )
        return {"SOURCE": (inputs, self._source.stride[1], lengths, strides), "TAPS": tuple(taps)}

    def _write_direct(self) -> tuple[str, list[str], dict[str, object]]:
        tile, lanes = self._tile, Axis("channels", self._channels.extent).index
        channel = self._group.index * self._channels.extent + lanes
        tile.write(f"has_channel = channels < {self._channels.extent}")
        operands = ["tl.zeros([1], tl.int32)", "tl.full([1], True, tl.int1)"]
        if self._spans_groups and (group := channel // self._outputs).terms:
            start = group * self._inputs * self._source.stride[1]
            operands = [tile.write_index(start), "has_channel"]
        pointer, weights = self._prepare_weights(packing.ONE_BY_ONE)
        offsets = channel // self._outputs * weights.group
        offsets += channel % self._outputs * weights.output
        as_vector = "" if lanes.terms else " + channels"  # a lone channel's offset is a scalar
        operands += [f"{pointer} + ({tile.write_index(offsets)}{as_vector})", "has_channel"]
        constants = self._make_geometry(self._inputs) | {"STEPS": (weights.tap, weights.chunk)}
        constants["SKIPS_PADDING"] = self._variant.skips_padding
        return "convolve_directly", operands, constants

    def _prepare_weights(self, chosen: packing.Packing) -> tuple[str, packing.Weights]:
        """Return the name of the weights' pointer, and how they lie."""
        in_tf32, unpacked = self._variant.method == "tf32", self._variant.unpacked_weights
        weights = packing.prepare_weights(
            self._builder, self._site.call, chosen, in_tf32=in_tf32, unpacked=unpacked
        )
        return self._tile.name_pointer(weights.buffer, weights.name), weights

    def _write_gemm(self) -> tuple[str, list[str], dict[str, object]]:
        variant, tile, is_last = self._variant, self._tile, self._source.stride[1] == 1
        words = variant.config.block_k
        max_k = {"ieee": 16, "tf32": words}.get(variant.method, 2 * words)
        is_packed, in_tf32 = not variant.unpacked_weights, variant.method == "tf32"
        chosen = packing.choose_packing(
            self._inputs, self._spatial[-1], max_k, in_vectors=is_last, may_fold=is_packed
        )
        pointer, weights = self._prepare_weights(chosen)
        # A chunk that holds only a copy's padding has no weights.
        unpadded, _ = library_calls.count_group_channels(self._site.call)
        chunks = cdiv(unpadded, chosen.chunk)
        constants = self._make_geometry(min(self._inputs, chunks * chosen.chunk))
        rounds = in_tf32 and not variant.packs_input
        constants["DOT"] = (self._outputs, *chosen, in_tf32, rounds, is_packed)
        constants["STEPS"] = (weights.tap, weights.chunk, weights.output)
        if (group := self._group.index * weights.group).terms:
            pointer += f" + {tile.write_index(group)}"
        return "convolve_by_dots", [pointer, "channels"], constants


def _write_offset(name: str, offset: Index, moving: list[Index]) -> str:
    return name if offset == Index() else f"{name} + {write_moving(offset, moving)}"

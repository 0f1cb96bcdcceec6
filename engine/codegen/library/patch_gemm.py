"""fp32 convolutions as GEMMs over patches: in fp16x3, or in TF32 where the library uses that."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET
from kernelopt.engine.codegen.ir import Stage, Unsupported, require
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent, unflatten
from kernelopt.engine.codegen.ir.tiling import VECTOR
from kernelopt.engine.codegen.ir.values import Value
from kernelopt.engine.codegen.library import patch_operands
from kernelopt.engine.codegen.library.batch import Count, count_blocks, count_points, find_last
from kernelopt.engine.codegen.library.call_site import CallSite, read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.convolution import (
    CAPTION,
    MAX_DIRECT_K,
    MIN_DOT_OUTPUTS,
    WORD_BYTES,
    place_epilogue,
)
from kernelopt.engine.codegen.library.epilogue import Tap
from kernelopt.engine.codegen.library.matmul import MAX_FP16X3_ACCUMULATORS, MIN_FP16X3_K
from kernelopt.engine.codegen.library.matmul_launches import SHORT_K
from kernelopt.engine.codegen.library.partials import Partials
from kernelopt.engine.codegen.library.patches import choose_patching
from kernelopt.engine.codegen.library.spatial_axes import find_spatial_axes
from kernelopt.engine.codegen.library.template_calls import write_call
from kernelopt.engine.codegen.library.tile import TileKernel, make_tile_value, write_moving
from kernelopt.engine.codegen.library.tile_config import (
    ENOUGH_PROGRAMS,
    MAX_BLOCK,
    TileConfig,
    choose_block,
)
from kernelopt.engine.core import library_calls
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Region

MAX_DIRECT_OUTPUTS = 16  # up to which a direct convolution with short sums is as fast as fp16x3
FEW_OUTPUTS = 32  # with more, an implicit GEMM in TF32 fills its dots without patches
MAX_POOLED = 4  # each result of a pooling window is one more copy of three loops
MAX_FP16X3_BLOCK_K = 64  # terms that a tensor core may sum, truncating as it goes
MAX_WIDTH = 8  # of the patches that are unfolded for their stores

# block_m counts patches, and block_n the outputs of a patch in all of their channels.
FP16X3_CONFIGS = (
    TileConfig(128, 64, 32, 4, 4),
    TileConfig(128, 128, 64, 8, 3),
    TileConfig(64, 64, 32, 4, 3),
)
TF32_CONFIGS = (
    TileConfig(128, 128, 32, 4, 3),
    TileConfig(128, 64, 32, 4, 3),
    TileConfig(64, 64, 32, 4, 3),
)


def apply(region: Region) -> Iterator[Choice]:
    site = read_call_site(region)
    require(site.call.result.dtype == "float32", "it is in 16 bits")
    require(may_win(site), "other kernels suit its channels and its window better")
    require(len(site.epilogue.taps) <= MAX_POOLED, "its pooling window is too large")
    configs = TF32_CONFIGS if region.uses_tf32 else FP16X3_CONFIGS
    tiles = extent(site.epilogue.axes) // ENOUGH_PROGRAMS
    filling = [c for c in configs if c.block_m * c.block_n <= tiles] or configs[-1:]
    held = site.epilogue.held_tiles + (0 if region.uses_tf32 else 1)
    shrunk = [config.shrink_to_hold(held, site.epilogue.min_channels) for config in filling]
    return _make_choices(site, shrunk)


def may_win(site: CallSite) -> bool:
    """Return whether patches are worth timing beside the kernels of `convolution`."""
    inputs, outputs = library_calls.count_group_channels(site.call)
    k = library_calls.get_reduction_length(site.call)
    if k < MIN_FP16X3_K or (inputs == 1 and outputs < MIN_DOT_OUTPUTS):
        return False
    if not site.region.uses_tf32:
        return k > MAX_DIRECT_K or outputs > MAX_DIRECT_OUTPUTS
    phased = [it for it in find_spatial_axes(site, site.call.operands[0]) if it.period > 1]
    shares_every_tap = all(it.kernel % it.period == 0 and it.dilation == 1 for it in phased)
    return outputs <= FEW_OUTPUTS or inputs < VECTOR or bool(phased and shares_every_tap)


def _make_choices(site: CallSite, configs: Iterable[TileConfig]) -> Iterator[Choice]:
    for config in configs:
        with ignoring(f"patches in tiles of {config}", Unsupported):
            yield make_choice(site, config)


def make_choice(site: CallSite, config: TileConfig) -> Choice:
    gemm, in_tf32 = PatchGemm(site, config), site.region.uses_tf32
    # The tile's width stays as it was asked for, since the patches follow from it.
    fitted = replace(gemm.config, block_n=config.block_n)
    near = [
        c for c in fitted.list_neighbors() if in_tf32 or c.accumulators <= MAX_FP16X3_ACCUMULATORS
    ]
    return Choice(
        replace(gemm.write().build(), scheme=None if in_tf32 else "split-fp16"),
        "tf32-patch-gemm" if in_tf32 else "fp16x3-patch-gemm",
        site.parameters,
        asdict(fitted),
        lambda: _make_choices(site, near),
        lambda other: make_choice(other, config),
        lambda: make_choice(site, gemm.config.shrink()),
        gemm.config.estimate_shared_bytes(WORD_BYTES),
        configure=lambda stored: make_choice(site, TileConfig.read(stored)),
    )


class PatchGemm:
    """A patch GEMM writes the launches of one convolution, with one config."""

    def __init__(self, site: CallSite, config: TileConfig) -> None:
        self._site, self._builder, epilogue = site, PlanBuilder(site.region), site.epilogue
        self._tile, self._in_tf32 = TileKernel(self._builder), site.region.uses_tf32
        max_n = max(config.block_n, choose_block(epilogue.min_channels, 16, MAX_BLOCK))
        self._patching = patching = choose_patching(site, max_n)
        self._image, self._group = epilogue.axes[0], Axis("group", site.call.keywords["groups"])
        self._channel = Axis("channel", patching.outputs)
        patches = [axis.patches for axis in reversed(patching.axes)]
        self._rows = patches if epilogue.merge else [*patches, self._image]
        # The dots have a patch's line among their columns. The epilogue may take it as pixels.
        within = [axis.within for axis in reversed(patching.axes)]
        self._unfolded = [within.pop(0)] if self._unfolds(within[0], max_n) else []
        self._columns = [self._channel, *([] if epilogue.reduces_channels else within)]
        self._apart = within if epilogue.reduces_channels else []  # in programs of their own
        self._width = extent(self._unfolded)
        self.config = self._fit(replace(config, block_n=max_n))
        self._part = self.config.block_k * cdiv(patching.k, self.config.block_k)
        weights = self._group.extent * patching.columns * self._part
        largest = max(self._width * extent(self._rows), 2 * patching.volume, weights)
        require(largest <= MAX_INT32_OFFSET, "it needs 64-bit offsets")
        require(min(extent(self._rows), extent(self._columns)) >= 2, "it has one patch or channel")

    def _unfolds(self, line: Axis, max_n: int) -> bool:
        patching, epilogue = self._patching, self._site.epilogue
        if MAX_WIDTH % line.extent or patching.columns == line.extent:
            return False
        if epilogue.reduces_channels:
            return line.extent * patching.outputs <= max_n
        return not epilogue.stores_channels_last  # so that it stores whole lines

    def _fit(self, config: TileConfig) -> TileConfig:
        max_m, max_k = min(config.block_m, MAX_BLOCK // self._width), config.block_k
        if not self._in_tf32:
            is_short = library_calls.get_reduction_length(self._site.call) <= SHORT_K
            max_k = min(max_k, 32 if is_short else MAX_FP16X3_BLOCK_K)
        return replace(
            config,
            block_m=choose_block(extent(self._rows), 16, max_m),
            block_n=choose_block(self._width * extent(self._columns), 16, config.block_n),
            block_k=choose_block(self._patching.k, 16, max_k),
        )

    def write(self) -> PlanBuilder:
        """Add the launches to the builder, and return it."""
        site, config, width = self._site, self.config, self._width
        tiles = Axis("tiles", cdiv(extent(self._rows), config.block_m))
        programs, pixels = self._enter(tiles), [*self._unfolded, *self._rows]
        self._write_corners()
        write_result = partial(self._write_result, self._write_operands())
        channel = self._group.index * self._channel.extent + self._channel.index
        stage = place_epilogue(site, write_result, channel, [a.place for a in self._patching.axes])
        partials = Partials(self._builder, pixels, [tiles, *self._columns[1:], *self._apart])
        sides = [("pixel", pixels), ("channel", self._columns)]
        stage = Stage(tuple(map(partials.store, stage.stores)))
        self._tile.finish(stage, dict(sides[::-1] if self._has_pixels_last else sides))
        blocks = {"PIXEL_BLOCK": config.block_m * width, "CHANNEL_BLOCK": config.block_n // width}
        blocks["DEPTH_BLOCK"] = config.block_k
        self._tile.launch(CAPTION, blocks, programs, config.num_warps, config.num_stages)
        if site.epilogue.merge:
            partials.merge(site.epilogue.merge)
        return self._builder

    @property
    def _has_pixels_last(self) -> bool:
        return self._width > 1 or not self._site.epilogue.stores_channels_last

    def _write_result(self, operands: list[str], tap: Tap) -> Value:
        """Return the tile of the convolution at one place of a pooling's window."""
        moving: list[Index] = []
        corners, places = "corners", (Index(), Index(), *tap[2:])[-3:]
        if any(at != Index() for at in places):
            pairs = zip(places, self._patching.axes, strict=True)
            steps = [write_moving(at * axis.spatial.scale, moving) for at, axis in pairs]
            corners = f"({', '.join(f'corners[{n}] + {by}' for n, by in enumerate(steps))})"
        template = "convolve_in_tf32" if self._in_tf32 else "convolve_in_fp16x3"
        text = write_call(template, [corners, *operands], self._make_constants())
        if self._width > 1:
            text = f"unfold_patches({text}, PATCH_WIDTH)"
        elif self._has_pixels_last:
            text += ".T"
        return make_tile_value(text, [*self._unfolded, *self._rows, *self._columns], moving)

    def _enter(self, tiles: Axis) -> Count:
        """Write where this program's tile lies, and return the number of programs."""
        tile, rows, config = self._tile, count_points(*self._rows), self.config
        block_m, block_n = "PIXEL_BLOCK", "CHANNEL_BLOCK"
        if self._width > 1:
            width = tile.name_size("PATCH_WIDTH", self._width)
            block_m, block_n = f"({block_m} // {width})", f"({block_n} * {width})"
        count, kinds = self._width * extent(self._columns), [*self._apart, self._group]
        columns = tile.name_size("COLUMNS", count)
        tile.write(
            f"channel_tile = tl.program_id(0) % tl.cdiv({columns}, {block_n})",
            f"pixel_tile = tl.program_id(0) // tl.cdiv({columns}, {block_n})",
            f"first = channel_tile * {block_n}",
            f"has_column = first + tl.arange(0, {block_n}) < {columns}",
        )
        if extent(kinds) > 1:
            tile.write(f"kind = pixel_tile % {extent(kinds)}", f"pixel_tile //= {extent(kinds)}")
            tile.write(f"first += kind * {columns}")
        tile.bind("kind", kinds)
        if self._image not in self._rows:
            kinds.append(self._image)
            tile.write(f"sample = pixel_tile // {tiles.extent}", f"pixel_tile %= {tiles.extent}")
            tile.bind("sample", [self._image])
            tile.bind("pixel_tile", [tiles])
        last = tile.name_size("LAST_PATCH", find_last(rows))
        tile.write(
            f"patches = tl.minimum(pixel_tile * {block_m} + tl.arange(0, {block_m}), {last})"
        )
        return (
            count_blocks(rows, config.block_m) * count_points(*kinds) * cdiv(count, config.block_n)
        )

    def _write_corners(self) -> None:
        """Write each patch's image, and where its window starts in the copy."""
        at = unflatten(Axis("patches", extent(self._rows)).index, self._rows)

        def write_vector(index: Index) -> str:
            text = self._tile.write_index(index.substitute(at))
            return text if index.axes & at.keys() else f"0 * patches + {text}".removesuffix(" + 0")

        corners = (write_vector(axis.patches.index * axis.step) for axis in self._patching.axes)
        self._tile.write(f"corners = {', '.join(corners)}")
        self._tile.write(f"image = tl.cast({write_vector(self._image.index)}, tl.int64)")

    def _write_operands(self) -> list[str]:
        """Launch what lays the operands out, and return the template's arguments for them."""
        tile, builder, call, patching = self._tile, self._builder, self._site.call, self._patching
        rows = [*self._unfolded, *self._columns, *self._apart, self._group]
        images = count_points(self._image)
        expanded = patch_operands.expand_weights(
            builder, call, patching, rows, self._channel, self._part, in_tf32=self._in_tf32
        )
        source, groups = call.operands[0], self._group.extent
        by_group = patching.inputs * source.stride[1]
        self._write_pointers("images", source.buffer, "source", source.stride[0], by_group)
        last = tile.name_size("LAST_FILTER", extent(rows) - 1)
        tile.write(f"filters = ({tile.name_pointer(expanded, 'expanded')}, {last}), first")
        if self._in_tf32:
            copy = patch_operands.pad_in_tf32(builder, call, patching, images)
            self._write_pointers("planes", copy, "copy", groups * patching.volume, patching.volume)
            return ["images", "planes", "filters", "has_column"]
        halves, notes = patch_operands.split_weights(builder, expanded, extent(rows), self._part)
        copy, scales = patch_operands.pad_in_halves(builder, call, patching, images)
        both = 2 * patching.volume
        self._write_pointers("planes", copy, "copy", groups * both, both)
        self._write_pointers("notes", scales, "image_notes", 2, 0)
        bounded = f"({tile.name_pointer(halves, 'weight_halves')}, {last})"
        notes = tile.name_pointer(notes, "weight_notes")
        tile.write(f"halves = {bounded}, {notes}, first, has_column")
        return ["images", "planes", "filters", "notes", "halves"]

    def _write_pointers(
        self, name: str, buffer: str, parameter: str, by_image: int, by_group: int
    ) -> None:
        """Write a variable that points to each patch's image and group in the buffer."""
        group = self._tile.write_index(self._group.index * by_group)
        start = f"{self._tile.name_pointer(buffer, parameter)} + image * {by_image}"
        self._tile.write(f"{name} = {start}" + ("" if group == "0" else f" + {group}"))

    def _make_constants(self) -> dict[str, object]:
        call, patching = self._site.call, self._patching
        counts, deltas = zip(*((len(a.window), a.window.step) for a in patching.axes), strict=True)
        line, skips = (patching.line, patching.channels), self._site.region.habits.skips_padding
        terms = library_calls.get_reduction_length(call)
        return {
            "SOURCE": patch_operands.describe_source(call.operands[0], patching),
            "WINDOW": (counts, deltas, line, skips),
            "COPY": (patching.strides, *patching.runs, patching.volume, terms),
            "PART": self._part,
            "BLOCK": "DEPTH_BLOCK",
        }

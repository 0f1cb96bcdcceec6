"""Lays out the operands of a convolution that is computed as a GEMM over patches."""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.convolution import inside, spread
from kernelopt.engine.codegen.library.templates.fp16x3 import halves_of, scales_for
from kernelopt.engine.codegen.library.templates.gemm import to_tf32


@triton.jit
def expand_weights(
    weights,
    expanded,
    ROWS: tl.constexpr,
    PART: tl.constexpr,
    SIZES: tl.constexpr,  # a patch's three lengths, a group's outputs, and the groups
    PITCHES: tl.constexpr,  # of those five, in rows
    STRIDES: tl.constexpr,  # of the weights' three taps, output, group and input
    WINDOW: tl.constexpr,
    LINE: tl.constexpr,  # a line's length in a window, its channels, and the real ones
    TAPS: tl.constexpr,  # for each axis: a formula's three terms, dilation and kernel
    IN_TF32: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
):
    """Copy a convolution's weights to a matrix, with a row for each output of a patch.

    A row runs along the patch's window. It holds -0.0 where, and only where, that has
    no tap of this output.
    """
    rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    along = tl.program_id(1) * DEPTH_BLOCK + tl.arange(0, DEPTH_BLOCK)[None, :]
    line, channel = along // LINE[0], along % LINE[0] % LINE[1]
    places = line // WINDOW[1], line % WINDOW[1], along % LINE[0] // LINE[1]
    offsets = rows // PITCHES[3] % SIZES[3] * STRIDES[3] + channel * STRIDES[5]
    offsets += rows // PITCHES[4] * STRIDES[4]
    is_tap = (rows < ROWS) & (channel < LINE[2])
    for axis in tl.static_range(3):
        within = rows // PITCHES[axis] % SIZES[axis]
        dilated = TAPS[axis][0] + TAPS[axis][1] * places[axis] + TAPS[axis][2] * within
        tap = dilated // TAPS[axis][3]
        is_tap &= (dilated >= 0) & (dilated % TAPS[axis][3] == 0)
        is_tap &= (tap < TAPS[axis][4]) & (places[axis] < WINDOW[axis])
        offsets += tap * STRIDES[axis]
    values = tl.load(weights + offsets, is_tap, 0.0)
    if IN_TF32:
        bits = to_tf32(values).to(tl.int32, bitcast=True) & -(2**13)
    else:
        bits = values.to(tl.int32, bitcast=True)
    bits = tl.where(is_tap, tl.where(bits == -(2**31), 0, bits), -(2**31))
    is_stored = (rows < ROWS) & (along < PART)
    values = bits.to(tl.float32, bitcast=True)
    tl.store(expanded + (rows * PART + along), values, is_stored)


@triton.jit
def find_extremes(
    source,
    extremes,
    IMAGE_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    SHAPE: tl.constexpr,  # of an image, from its fastest axis
    STRIDES: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store the largest finite and the least nonzero magnitude in part of an image."""
    source += (tl.program_id(0) // PARTS).to(tl.int64) * IMAGE_STRIDE
    largest = tl.zeros([BLOCK], tl.float32)
    least = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(tl.program_id(0) % PARTS * BLOCK, COUNT, PARTS * BLOCK):
        places = start + tl.arange(0, BLOCK)
        offsets, rest = 0, places
        for axis in tl.static_range(RANK - 1):
            offsets += rest % SHAPE[axis] * STRIDES[axis]
            rest //= SHAPE[axis]
        offsets += rest * STRIDES[RANK - 1]
        sizes = tl.abs(tl.load(source + offsets, places < COUNT, 0.0))
        largest = tl.maximum(largest, tl.where(sizes < float("inf"), sizes, 0.0))
        least = tl.minimum(least, tl.where(sizes > 0.0, sizes, float("inf")))
    tl.store(extremes + 2 * tl.program_id(0), tl.max(largest))
    tl.store(extremes + 2 * tl.program_id(0) + 1, tl.min(least))


@triton.jit
def load_padded(source, SOURCE, COPY, PIXEL_BLOCK, CHANNEL_BLOCK):
    """Return this program's block of a padded copy of images, and where it belongs.

    The copy's axes are the image, the group, three of pixels, and the channel.
    """
    INPUTS: tl.constexpr = SOURCE[0]  # channels in one group
    INPUT_STRIDE: tl.constexpr = SOURCE[1]
    LENGTHS: tl.constexpr = SOURCE[2]
    STRIDES: tl.constexpr = SOURCE[3]
    IMAGE_STRIDE: tl.constexpr = SOURCE[4]
    FIRSTS: tl.constexpr = SOURCE[5]  # where the copy starts, on each axis
    GROUPS: tl.constexpr = COPY[0]
    PADDED: tl.constexpr = COPY[1]
    CHANNELS: tl.constexpr = COPY[2]
    PIXELS: tl.constexpr = PADDED[0] * PADDED[1] * PADDED[2]
    PIXELS_LAST: tl.constexpr = INPUT_STRIDE != 1
    tiles = tl.cdiv(CHANNELS, CHANNEL_BLOCK)
    channels = tl.program_id(0) % tiles * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    channels = spread(channels, not PIXELS_LAST)
    group, rest = (
        tl.program_id(0) // tiles % GROUPS,
        tl.program_id(0) // tiles // GROUPS,
    )
    pixels = rest % tl.cdiv(PIXELS, PIXEL_BLOCK) * PIXEL_BLOCK + tl.arange(
        0, PIXEL_BLOCK
    )
    pixels = spread(pixels, PIXELS_LAST)
    image = (rest // tl.cdiv(PIXELS, PIXEL_BLOCK)).to(tl.int64)
    lines = pixels // PADDED[2]
    places = lines // PADDED[1], lines % PADDED[1], pixels % PADDED[2]
    offsets, is_real = 0, pixels < PIXELS
    for axis in tl.static_range(3):
        place = places[axis] + FIRSTS[axis]
        is_real = inside(is_real, place, LENGTHS[axis], True)
        offsets += place * STRIDES[axis]
    offsets += (group * INPUTS + channels) * INPUT_STRIDE
    is_read = is_real & (channels < INPUTS)
    values = tl.load(source + image * IMAGE_STRIDE + offsets, is_read, 0.0)
    is_stored = (pixels < PIXELS) & (channels < CHANNELS)
    return values, image, group, pixels * CHANNELS + channels, is_stored


@triton.jit
def pad_in_tf32(
    source,
    copy,
    SOURCE: tl.constexpr,
    COPY: tl.constexpr,
    VOLUME: tl.constexpr,
    PIXEL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Copy each group of each image to channels-last, padded and rounded to TF32."""
    block = load_padded(source, SOURCE, COPY, PIXEL_BLOCK, CHANNEL_BLOCK)
    values, image, group, offsets, is_stored = block
    copy += (image * COPY[0] + group) * VOLUME
    tl.store(copy + offsets, to_tf32(values), is_stored)


@triton.jit
def pad_in_halves(
    source,
    copy,
    extremes,
    notes,  # each image's inverse scale, and 1 if any of its elements lost bits
    SOURCE: tl.constexpr,
    COPY: tl.constexpr,
    VOLUME: tl.constexpr,
    PARTS: tl.constexpr,
    PIXEL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Copy each group of each image to channels-last, padded, scaled and split in two.

    The high half is +0.0 for a zero alone. What only rounds to zero becomes -0.0.
    """
    block = load_padded(source, SOURCE, COPY, PIXEL_BLOCK, CHANNEL_BLOCK)
    values, image, group, offsets, is_stored = block
    extremes += 2 * (image * PARTS + tl.arange(0, PARTS))
    scale, inverse = scales_for(tl.max(tl.load(extremes), 0, keep_dims=True))
    high, low, _ = halves_of(values, scale)
    bits = high.to(tl.int16, bitcast=True)
    bits = tl.where(values == 0.0, 0, tl.where(bits == 0, -(2**15), bits)).to(tl.int16)
    copy += (image * COPY[0] + group) * (2 * VOLUME)
    tl.store(copy + offsets, bits.to(tl.float16, bitcast=True), is_stored)
    tl.store(copy + VOLUME + offsets, low, is_stored)
    if (group == 0) & (tl.min(offsets) == 0):
        least = tl.min(tl.load(extremes + 1), 0, keep_dims=True)
        lost = halves_of(least[:, None], scale)[2]
        tl.store(notes + 2 * image, tl.max(inverse))
        tl.store(notes + 2 * image + 1, tl.max(lost))

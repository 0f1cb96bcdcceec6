"""Convolutions over three axes. A smaller one leaves the first at length 1.

A tile is a vector of pixels by a vector of channels.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.gemm import to_tf32


@triton.jit
def spread(vector, IS_LAST: tl.constexpr):
    """Add an axis. Triton lays threads along the last if none is known contiguous."""
    return tl.expand_dims(vector, 0 if IS_LAST else 1)


@triton.jit
def inside(mask, places, LENGTH: tl.constexpr, IS_PADDED: tl.constexpr):
    if IS_PADDED:
        mask = mask & (places >= 0) & (places < LENGTH)
    return mask


@triton.jit
def digit(number, count, MOST: tl.constexpr):
    """Return the next digit and the rest. A constant 0 keeps addresses aligned."""
    if MOST == 1:
        low, rest = 0, number
    else:
        low, rest = number % count, number // count
    return low, rest


@triton.jit
def pack_weights(
    weights,
    packed,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDES: tl.constexpr,
    FOLD: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    IN_TF32: tl.constexpr,
):
    """Copy a convolution's weights to [group, tap, chunk, output, DEPTH_BLOCK].

    The last axis holds FOLD neighboring taps, each with a CHUNK of inputs, and then
    zeros. STRIDES are those of the group, the output, the input and the three taps.
    """
    outputs = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    along = tl.arange(0, DEPTH_BLOCK)[None, :]
    rest = tl.program_id(0)
    inputs = rest % tl.cdiv(INPUTS, CHUNK) * CHUNK + along % CHUNK
    rest //= tl.cdiv(INPUTS, CHUNK)
    offsets = (rest % (KERNEL[2] // FOLD) + along // CHUNK) * STRIDES[5]
    rest //= KERNEL[2] // FOLD
    row = rest % KERNEL[1] * STRIDES[4]
    offsets += row + rest // KERNEL[1] % KERNEL[0] * STRIDES[3]
    offsets += rest // (KERNEL[1] * KERNEL[0]) * STRIDES[0] + inputs * STRIDES[2]
    is_real = (outputs < OUTPUTS) & (along < FOLD * CHUNK) & (inputs < INPUTS)
    values = tl.load(weights + offsets + outputs * STRIDES[1], is_real, 0.0)
    if IN_TF32:
        values = to_tf32(values)
    places = (tl.program_id(0) * OUTPUTS + outputs) * DEPTH_BLOCK + along
    tl.store(packed + places, values, outputs < OUTPUTS)


@triton.jit
def pack_input(
    source,
    packed,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    STRIDES: tl.constexpr,
    IN_TF32: tl.constexpr,
    PIXEL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Copy images to channels-last, with zeros up to PADDED channels.

    STRIDES are those of the image and the channel.
    """
    tiles = tl.cdiv(PADDED, CHANNEL_BLOCK)
    first_channel = tl.program_id(0) % tiles * CHANNEL_BLOCK
    channels = first_channel + tl.arange(0, CHANNEL_BLOCK)[:, None]
    rest = tl.program_id(0) // tiles
    first_pixel = rest % tl.cdiv(PIXELS, PIXEL_BLOCK) * PIXEL_BLOCK
    pixels = first_pixel + tl.arange(0, PIXEL_BLOCK)[None, :]
    image = (rest // tl.cdiv(PIXELS, PIXEL_BLOCK)).to(tl.int64)
    address = source + image * STRIDES[0] + (channels * STRIDES[1] + pixels)
    values = tl.load(address, (channels < CHANNELS) & (pixels < PIXELS), 0.0)
    if IN_TF32:
        values = to_tf32(values)
    address = packed + image * (PIXELS * PADDED) + (pixels * PADDED + channels)
    tl.store(address, values, (channels < PADDED) & (pixels < PIXELS))


@triton.jit
def convolve_by_dots(
    pixels, has_pixel, origins, firsts, weights, outputs, SOURCE, TAPS, DOT, STEPS
):
    """Return a [pixels, outputs] tile of a convolution, as an implicit GEMM.

    `pixels` points to each window's first tap, and `origins` is that tap's place on
    each of three axes. LENGTHS and STRIDES are the input's. Every SKIPS-th tap from
    `firsts` on meets the input, which moves by DELTAS from one to the next. STEPS are
    the strides of the group's weights by tap, by chunk and by output.
    """
    INPUTS: tl.constexpr = SOURCE[0]  # channels in one group
    INPUT_STRIDE: tl.constexpr = SOURCE[1]
    LENGTHS: tl.constexpr = SOURCE[2]
    STRIDES: tl.constexpr = SOURCE[3]
    PIXELS_LAST: tl.constexpr = INPUT_STRIDE != 1
    KERNEL: tl.constexpr = TAPS[0]
    SKIPS: tl.constexpr = TAPS[1]
    DELTAS: tl.constexpr = TAPS[2]
    PADDED: tl.constexpr = TAPS[3]
    OUTPUTS: tl.constexpr = DOT[0]  # this and the next three are as in `pack_weights`
    FOLD: tl.constexpr = DOT[1]
    CHUNK: tl.constexpr = DOT[2]
    DEPTH_BLOCK: tl.constexpr = DOT[3]
    IN_TF32: tl.constexpr = DOT[4]
    ROUNDS: tl.constexpr = DOT[5]  # the input is not in TF32 yet
    IS_PACKED: tl.constexpr = DOT[6]  # the weights are rounded, and padded with zeros
    CHUNKS: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    along = tl.arange(0, DEPTH_BLOCK)
    inputs = spread(along % CHUNK if FOLD > 1 else along, not PIXELS_LAST)
    block = spread(pixels, PIXELS_LAST) + inputs * INPUT_STRIDE
    if FOLD > 1:
        folded = spread(along // CHUNK, not PIXELS_LAST) * DELTAS[2]
        block += folded * STRIDES[2]
    clamped = tl.minimum(outputs, OUTPUTS - 1)
    weights += clamped[:, None] * STEPS[2] + along[None, :]
    planes = tl.cdiv(KERNEL[0] - firsts[0], SKIPS[0])
    rows = tl.cdiv(KERNEL[1] - firsts[1], SKIPS[1])
    columns = tl.cdiv(KERNEL[2] // FOLD - firsts[2], SKIPS[2])
    total = tl.zeros([pixels.shape[0], outputs.shape[0]], tl.float32)
    for turn in range(planes * rows * columns * CHUNKS):
        chunk, rest = digit(turn, CHUNKS, CHUNKS)
        column, rest = digit(rest, columns, KERNEL[2] // FOLD)
        row, rest = digit(rest, rows, KERNEL[1])
        plane, rest = digit(rest, planes, KERNEL[0])
        mask = inside(has_pixel, origins[0] + plane * DELTAS[0], LENGTHS[0], PADDED[0])
        mask = inside(mask, origins[1] + row * DELTAS[1], LENGTHS[1], PADDED[1])
        places = spread(origins[2] + column * DELTAS[2], PIXELS_LAST)
        if FOLD > 1:
            places += folded
        is_real = inside(spread(mask, PIXELS_LAST), places, LENGTHS[2], PADDED[2])
        if INPUTS % CHUNK != 0 or CHUNK * FOLD != DEPTH_BLOCK:
            is_real &= spread(along < FOLD * CHUNK, not PIXELS_LAST) & (
                inputs < INPUTS - chunk * CHUNK
            )
        shift = plane * (DELTAS[0] * STRIDES[0]) + row * (DELTAS[1] * STRIDES[1])
        shift += column * (DELTAS[2] * STRIDES[2]) + chunk * (CHUNK * INPUT_STRIDE)
        values = tl.load(block + shift, is_real, 0.0)
        if PIXELS_LAST:
            values = values.T
        tap = (firsts[0] + plane * SKIPS[0]) * KERNEL[1]
        tap = (tap + firsts[1] + row * SKIPS[1]) * (KERNEL[2] // FOLD)
        tap += firsts[2] + column * SKIPS[2]
        address = weights + (tap * STEPS[0] + chunk * STEPS[1])
        if IS_PACKED or INPUTS % DEPTH_BLOCK == 0:
            factors = tl.load(address).T
        else:
            factors = tl.load(address, along[None, :] < INPUTS - chunk * CHUNK, 0.0).T
        if IN_TF32 and not IS_PACKED:
            factors = to_tf32(factors)
        if ROUNDS:
            values = to_tf32(values)
        if IN_TF32:
            total = tl.dot(values, factors, total, input_precision="tf32")
        else:
            total = tl.dot(values, factors, total, input_precision="ieee")
    return total


@triton.jit
def convolve_directly(
    pixels,
    has_pixel,
    origins,
    firsts,
    groups,
    has_group,
    weights,
    has_channel,
    SOURCE,
    TAPS,
    STEPS,
    SKIPS_PADDING,
):
    """Return a [pixels, channels] tile of a convolution, by multiply-adds in fp32.

    `pixels` points to each window's first tap, and `origins` is that tap's place on
    each of three axes. LENGTHS and STRIDES are the input's. Every SKIPS-th tap from
    `firsts` on meets the input, which moves by DELTAS from one to the next. `groups` is
    each channel's offset in the input, and `weights` points to each channel's first.
    STEPS are their strides by tap and by input.
    """
    INPUTS: tl.constexpr = SOURCE[0]  # channels in one group
    INPUT_STRIDE: tl.constexpr = SOURCE[1]
    LENGTHS: tl.constexpr = SOURCE[2]
    STRIDES: tl.constexpr = SOURCE[3]
    PIXELS_LAST: tl.constexpr = INPUT_STRIDE != 1
    KERNEL: tl.constexpr = TAPS[0]
    SKIPS: tl.constexpr = TAPS[1]
    DELTAS: tl.constexpr = TAPS[2]
    PADDED: tl.constexpr = TAPS[3]
    block = spread(pixels, PIXELS_LAST) + spread(groups, not PIXELS_LAST)
    planes = tl.cdiv(KERNEL[0] - firsts[0], SKIPS[0])
    rows = tl.cdiv(KERNEL[1] - firsts[1], SKIPS[1])
    total = spread(tl.zeros(pixels.shape, tl.float32), PIXELS_LAST)
    total += spread(tl.zeros(weights.shape, tl.float32), not PIXELS_LAST)
    for turn in range(INPUTS * planes * rows):
        row, rest = digit(turn, rows, KERNEL[1])
        plane, rest = digit(rest, planes, KERNEL[0])
        channel, rest = digit(rest, INPUTS, INPUTS)
        mask = inside(has_pixel, origins[0] + plane * DELTAS[0], LENGTHS[0], PADDED[0])
        mask = inside(mask, origins[1] + row * DELTAS[1], LENGTHS[1], PADDED[1])
        shift = plane * (DELTAS[0] * STRIDES[0]) + row * (DELTAS[1] * STRIDES[1])
        shift += channel * INPUT_STRIDE
        taps = (firsts[0] + plane * SKIPS[0]) * KERNEL[1]
        taps = (taps + firsts[1] + row * SKIPS[1]) * KERNEL[2]
        for column in tl.static_range((KERNEL[2] + SKIPS[2] - 1) // SKIPS[2]):
            tap = firsts[2] + column * SKIPS[2]
            is_tap = tap < KERNEL[2]
            places = origins[2] + column * DELTAS[2]
            is_real = inside(mask, places, LENGTHS[2], PADDED[2]) & is_tap
            is_read = spread(is_real, PIXELS_LAST) & spread(has_group, not PIXELS_LAST)
            address = block + (shift + column * DELTAS[2] * STRIDES[2])
            values = tl.load(address, is_read, 0.0)
            place = (taps + tap) * STEPS[0] + channel * STEPS[1]
            factors = tl.load(weights + place, has_channel & is_tap, 0.0)
            values = values.to(tl.float32)
            added = total + values * spread(factors.to(tl.float32), not PIXELS_LAST)
            if SKIPS_PADDING:
                added = tl.where(spread(is_real, PIXELS_LAST), added, total)
            total = added
    if PIXELS_LAST:
        total = total.T
    return total

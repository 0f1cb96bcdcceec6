"""Convolutions as GEMMs whose rows are patches of outputs, in fp16x3 or in TF32.

`corners` has each window's place on three axes of the input's padded copy. `filters` is
the weights' matrix with its last row's number, and the tile's first row in it.
"""

import triton
import triton.language as tl

from kernelopt.engine.codegen.library.templates.convolution import digit, inside
from kernelopt.engine.codegen.library.templates.fp16x3 import (
    add_products,
    by_pointer,
    is_accurate,
    load_notes,
)


@triton.jit
def point_to_windows(copy, corners, COPY):
    STRIDES: tl.constexpr = COPY[0]
    offsets = corners[0] * STRIDES[0] + corners[1] * STRIDES[1]
    return (copy + (offsets + corners[2] * STRIDES[2]))[:, None]


@triton.jit
def point_to_filters(filters, columns, PART):
    """Point to the weights of the tile's columns. Those past the last repeat it."""
    bounded, first = filters
    expanded, last = bounded
    return expanded + tl.minimum(first + columns, last) * PART


@triton.jit
def walk_window(start, COPY, BLOCK):
    """Return the offsets of a block of a window. Past its end, it starts over."""
    LENGTH: tl.constexpr = COPY[1]  # of a run
    COUNTS: tl.constexpr = COPY[2]
    STEPS: tl.constexpr = COPY[3]
    along = start + tl.arange(0, BLOCK)
    column, rest = digit(along // LENGTH, COUNTS[2], COUNTS[2])
    row, rest = digit(rest, COUNTS[1], COUNTS[1])
    plane, rest = digit(rest, COUNTS[0], COUNTS[0])
    offsets = along % LENGTH + column * STEPS[2] + row * STEPS[1] + plane * STEPS[0]
    return offsets[None, :]


@triton.jit
def sum_terms(images, corners, weights, SOURCE, WINDOW):
    """Return a [patches, columns] tile of a convolution in fp32, term by term."""
    INPUTS: tl.constexpr = SOURCE[0]  # channels in one group
    INPUT_STRIDE: tl.constexpr = SOURCE[1]
    LENGTHS: tl.constexpr = SOURCE[2]
    STRIDES: tl.constexpr = SOURCE[3]
    FIRSTS: tl.constexpr = SOURCE[5]
    COUNTS: tl.constexpr = WINDOW[0]
    DELTAS: tl.constexpr = WINDOW[1]
    LINE: tl.constexpr = WINDOW[2]  # as in `expand_weights`
    SKIPS_PADDING: tl.constexpr = WINDOW[3]
    total = tl.zeros([images.shape[0], weights.shape[1]], tl.float32)
    for turn in range(COUNTS[0] * COUNTS[1] * COUNTS[2]):
        line = turn // COUNTS[2]
        taps = line // COUNTS[1], line % COUNTS[1], turn % COUNTS[2]
        pixels, is_real = images[:, None], tl.full([images.shape[0], 1], True, tl.int1)
        for axis in tl.static_range(3):
            place = corners[axis][:, None] + (FIRSTS[axis] + taps[axis] * DELTAS[axis])
            is_real = inside(is_real, place, LENGTHS[axis], True)
            pixels += place * STRIDES[axis]
        part = tl.zeros(total.shape, tl.float32)
        for channel in tl.range(INPUTS, num_stages=1):
            values = tl.load(pixels + channel * INPUT_STRIDE, is_real, 0.0)
            factors = tl.load(weights + (line * LINE[0] + taps[2] * LINE[1] + channel))
            is_term = factors.to(tl.int32, bitcast=True) != -(2**31)
            if SKIPS_PADDING:
                is_term = is_term & is_real
            part = tl.where(is_term, part + values * factors, part)
        total += part
    return total


@triton.jit
def redo_patches(total, images, corners, filters, SOURCE, WINDOW, PART):
    """Compute a tile again in fp32, in narrow strips that need few registers."""
    PATCHES: tl.constexpr = total.shape[0]
    STRIPS: tl.constexpr = total.shape[1] // 4
    strips = tl.arange(0, total.shape[1])[None, :] // 4
    for strip in range(STRIPS):
        weights = point_to_filters(filters, 4 * strip + tl.arange(0, 4), PART)
        sums = sum_terms(images, corners, weights[None, :], SOURCE, WINDOW)
        repeated = tl.broadcast_to(sums[:, None, :], [PATCHES, STRIPS, 4])
        total = tl.where(strips == strip, tl.reshape(repeated, total.shape), total)
    return total


@triton.jit
def convolve_in_tf32(
    corners, images, copy, filters, has_column, SOURCE, WINDOW, COPY, PART, BLOCK
):
    """Return a [patches, columns] tile of a convolution, in TF32.

    A tile that holds NaN is done again, since Inf may have met a weight that is no tap.
    """
    windows = point_to_windows(copy, corners, COPY)
    weights = point_to_filters(filters, tl.arange(0, has_column.shape[0]), PART)
    weights = weights[:, None] + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([windows.shape[0], weights.shape[0]], tl.float32)
    for start in range(0, PART, BLOCK):
        values = tl.load(windows + walk_window(start, COPY, BLOCK))
        factors = tl.load(weights + start)
        total = tl.dot(values, factors.T, total, input_precision="tf32")
    if tl.max((total != total).to(tl.int32)) == 1:
        total = redo_patches(total, images, corners, filters, SOURCE, WINDOW, PART)
    return total


@triton.jit
def sum_magnitudes(windows, filters, inverses, COPY, PART):
    """Return about the scaled sum of |input * weight|, which is 0 only if all are."""
    weights = point_to_filters(filters, tl.arange(0, inverses.shape[0]), PART)
    weights = weights[:, None] + tl.arange(0, 16)[None, :]
    total = tl.zeros([windows.shape[0], weights.shape[0]], tl.float32)
    for start in tl.range(0, PART, 16, num_stages=1):
        bits = tl.load(windows + walk_window(start, COPY, 16)).to(
            tl.int16, bitcast=True
        )
        bits = ((bits & 0x7FFF) | (bits != 0)).to(tl.int16)
        sizes = tl.abs(tl.load(weights + start))
        scaled = tl.maximum(sizes / inverses[:, None], 2.0**-24)
        scaled = tl.where(sizes == 0.0, 0.0, scaled).to(tl.float16)
        total = tl.dot(bits.to(tl.float16, bitcast=True), scaled.T, total)
    return total


@triton.jit
def convolve_in_fp16x3(
    corners, images, copy, filters, notes, halves, SOURCE, WINDOW, COPY, PART, BLOCK
):
    """Return a [patches, columns] tile of an fp32 convolution, from fp16 halves.

    A tile that lost bits could have changed, or that holds NaN, is done again in fp32.
    """
    VOLUME: tl.constexpr = COPY[4]
    TERMS: tl.constexpr = COPY[5]  # of one output
    windows, has_column = point_to_windows(copy, corners, COPY), halves[3]
    total = tl.zeros([windows.shape[0], has_column.shape[0]], tl.float32)
    cross = tl.zeros(total.shape, tl.float32)
    for start in range(0, PART, BLOCK):
        address = windows + walk_window(start, COPY, BLOCK)
        left_high, left_low = tl.load(address), tl.load(address + VOLUME)
        right_high, right_low = by_pointer(halves, start, PART, BLOCK)
        total, cross = add_products(
            total, cross, left_high, left_low, right_high, right_low
        )
    total += cross * 2.0**-11
    column_scale, column_losses = load_notes(halves)
    losses = TERMS * tl.load(notes + 1)[:, None] + column_losses[None, :]
    is_good = is_accurate(total, losses, has_column[None, :])
    if not is_good:  # but a sum that cancels is no more accurate than its terms in fp32
        sizes = sum_magnitudes(windows, filters, column_scale, COPY, PART)
        is_doubted = has_column[None, :] & ((sizes != 0.0) | (total != 0.0))
        sizes = tl.where(total == total, sizes, total)
        is_good = is_accurate(sizes, losses, is_doubted)
    total *= tl.load(notes)[:, None] * column_scale[None, :]
    if not is_good:
        total = redo_patches(total, images, corners, filters, SOURCE, WINDOW, PART)
    return total


@triton.jit
def unfold_patches(tile, WIDTH):
    """Return [channels, pixels], where each WIDTH columns were neighboring pixels."""
    PATCHES: tl.constexpr = tile.shape[0]
    CHANNELS: tl.constexpr = tile.shape[1] // WIDTH
    by_channel = tl.permute(tl.reshape(tile, [PATCHES, CHANNELS, WIDTH]), [1, 0, 2])
    return tl.reshape(by_channel, [CHANNELS, PATCHES * WIDTH])

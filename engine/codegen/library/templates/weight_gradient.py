"""The weight gradient of a 2-D convolution, as an implicit GEMM over all pixels.

M runs over the taps and input channels, and N over the output channels. K is split over
programs, whose sums a second launch adds in a fixed order.
"""

import triton
import triton.language as tl


@triton.jit
def sum_patches(
    gradient,
    source,
    partials,
    GRADIENT: tl.constexpr,
    GRADIENT_STRIDES: tl.constexpr,
    SOURCE: tl.constexpr,
    SOURCE_STRIDES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PATCH: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Sum one split's patches of pixels, for TILES tiles that share the gradient.

    GRADIENT and SOURCE are shapes. DOWN and ACROSS hold an axis's kernel size, stride,
    padding and dilation. Splits take patches in turn, so that they meet in L2.
    """
    INPUTS: tl.constexpr = SOURCE[1]
    M: tl.constexpr = DOWN[0] * ACROSS[0] * INPUTS
    BANDS: tl.constexpr = (GRADIENT[2] + PATCH[0] - 1) // PATCH[0]
    STRIPS: tl.constexpr = (GRADIENT[3] + PATCH[1] - 1) // PATCH[1]
    first = tl.program_id(0) * (TILES * BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    split = tl.program_id(2)
    pixels = tl.arange(0, PATCH[0] * PATCH[1])[:, None]
    rows, columns = pixels // PATCH[1], pixels % PATCH[1]
    places = rows * GRADIENT_STRIDES[2] + columns * GRADIENT_STRIDES[3]
    places += outputs * GRADIENT_STRIDES[1]
    totals = ()
    for _ in tl.static_range(TILES):
        totals += (tl.zeros([BLOCK_M, BLOCK_N], tl.float32),)
    for patch in range(split, GRADIENT[0] * BANDS * STRIPS, tl.num_programs(2)):
        image = tl.cast(patch // (BANDS * STRIPS), tl.int64)
        top, left = patch // STRIPS % BANDS * PATCH[0], patch % STRIPS * PATCH[1]
        has_pixel = tl.full(pixels.shape, True, tl.int1)
        if GRADIENT[2] % PATCH[0] != 0 or GRADIENT[3] % PATCH[1] != 0:
            has_pixel = (rows < GRADIENT[2] - top) & (columns < GRADIENT[3] - left)
        corner = gradient + image * GRADIENT_STRIDES[0]
        corner += top * GRADIENT_STRIDES[2] + left * GRADIENT_STRIDES[3]
        factors = tl.load(corner + places, has_pixel & (outputs < GRADIENT[1]), 0.0)
        top, left = top * DOWN[1] - DOWN[2], left * ACROSS[1] - ACROSS[2]
        corner = source + image * SOURCE_STRIDES[0]
        corner += top * SOURCE_STRIDES[2] + left * SOURCE_STRIDES[3]
        added = ()
        for tile in tl.static_range(TILES):
            along = first + tile * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
            y = rows * DOWN[1] + along // (ACROSS[0] * INPUTS) * DOWN[3]
            x = columns * ACROSS[1] + along // INPUTS % ACROSS[0] * ACROSS[3]
            is_real = has_pixel & (along < M)
            if DOWN[2] > 0:
                is_real &= (y >= -top) & (y < SOURCE[2] - top)
            if ACROSS[2] > 0:
                is_real &= (x >= -left) & (x < SOURCE[3] - left)
            offsets = y * SOURCE_STRIDES[2] + x * SOURCE_STRIDES[3]
            offsets += along % INPUTS * SOURCE_STRIDES[1]
            values = tl.load(corner + offsets, is_real, 0.0)
            added += (tl.dot(values.T, factors, totals[tile]),)
        totals = added
    for tile in tl.static_range(TILES):
        taps = first + tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        address = partials + ((split * M + taps) * GRADIENT[1] + outputs)
        tl.store(address, totals[tile], (taps < M) & (outputs < GRADIENT[1]))


@triton.jit
def merge_patches(
    partials,
    result,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add up the splits' sums, and store them in the weight's SHAPE and STRIDES."""
    COUNT: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2] * SHAPE[3]
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, SPLIT_BLOCK)[:, None]
    is_real = (splits < SPLITS) & (places[None, :] < COUNT)
    total = tl.sum(
        tl.load(partials + splits * COUNT + places[None, :], is_real, 0.0), 0
    )
    taps = places // (SHAPE[0] * SHAPE[1])
    offsets = (
        places % SHAPE[0] * STRIDES[0] + places // SHAPE[0] % SHAPE[1] * STRIDES[1]
    )
    offsets += taps // SHAPE[3] * STRIDES[2] + taps % SHAPE[3] * STRIDES[3]
    tl.store(result + offsets, total, places < COUNT)

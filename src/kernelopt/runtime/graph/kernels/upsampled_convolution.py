"""The kernels of `rules/upsampled_convolution.py`.

A cell lies between four pixels of the small image, so an image has one more row and one
more column of cells than of pixels. Rows of cells are counted through all the images.
"""

import triton
import triton.language as tl


@triton.jit
def locate_cells(
    first_row, overlap, height, width, channels, CELL_BLOCK, CHANNEL_BLOCK
):
    """Return this program's cells and channels in a band, past its `overlap` rows."""
    tiles = tl.cdiv(width + 1, CELL_BLOCK)
    band_row = overlap + tl.program_id(0) // tiles
    image = ((first_row + band_row) // (height + 1)).to(tl.int64)
    row = (first_row + band_row) % (height + 1)
    column = tl.program_id(0) % tiles * CELL_BLOCK + tl.arange(0, CELL_BLOCK)[:, None]
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    cell = band_row.to(tl.int64) * (width + 1) + column
    is_cell = (column <= width) & (channel < channels)
    return image, row, column, channel, cell, is_cell


@triton.jit
def gather_corners(
    images,
    corners,
    first_row,
    height,
    width,
    channels,
    CELL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Copy the pixels around each cell of a band, clockwise from the upper left."""
    image, row, column, channel, cell, is_cell = locate_cells(
        first_row, 0, height, width, channels, CELL_BLOCK, CHANNEL_BLOCK
    )
    for corner in tl.static_range(4):
        y, x = row - 1 + corner // 2, column - 1 + (corner + 1) // 2 % 2
        is_pixel = is_cell & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixel = (image * height + y) * width + x
        values = tl.load(images + pixel * channels + channel, is_pixel, 0.0)
        tl.store(corners + (cell * 4 + corner) * channels + channel, values, is_cell)


@triton.jit
def add_products(
    of_corners,
    of_column,
    of_row,
    of_center,
    bias,
    out,
    first_row,
    overlap,
    height,
    width,
    channels,
    HAS_BIAS: tl.constexpr,
    CELL_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
):
    """Write the four outputs around each cell of a band, past its `overlap` rows."""
    image, row, column, channel, cell, is_cell = locate_cells(
        first_row, overlap, height, width, channels, CELL_BLOCK, CHANNEL_BLOCK
    )
    shared = tl.load(of_corners + cell * channels + channel, is_cell, 0.0)
    if HAS_BIAS:
        shared += tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)
    for down in tl.static_range(2):
        y, above = 2 * row - 1 + down, cell + (down - 1) * (width + 1)
        has_row = is_cell & (y >= 0) & (y < 2 * height)
        along = shared + tl.load(of_row + above * channels + channel, has_row, 0.0)
        for right in tl.static_range(2):
            x, left = 2 * column - 1 + right, (right - 1) * channels + channel
            is_pixel = has_row & (x >= 0) & (x < 2 * width)
            total = along + tl.load(of_column + cell * channels + left, is_pixel, 0.0)
            total += tl.load(of_center + above * channels + left, is_pixel, 0.0)
            pixel = (image * 2 * height + y) * 2 * width + x
            tl.store(out + pixel * channels + channel, total, is_pixel)

"""Tiles of a 16-bit GEMM whose operands come through TMA descriptors.

TMA reads zeros past the end of a matrix and writes nothing there, so no mask is needed.
"""

import triton
import triton.language as tl


@triton.jit
def place_tile(number, row_tiles, column_tiles):
    """Return a tile's row and column. Neighbors share operands in L2.

    Tiles go down bands of eight rows, and along the rows that are left over. That needs
    no division by a variable, which would be slow in every step of a loop.
    """
    band, within = number // (8 * column_tiles), number % (8 * column_tiles)
    is_whole = 8 * band + 8 <= row_tiles
    row = 8 * band + tl.where(is_whole, within & 7, within // column_tiles)
    column = tl.where(is_whole, within >> 3, within % column_tiles)
    return row, column


@triton.jit
def load_bias(bias, first, COLUMNS, HEIGHT, WIDTH):
    """Return a tile with the bias in each row."""
    columns = first + tl.arange(0, WIDTH)[None, :]
    values = tl.load(bias + columns, columns < COLUMNS, 0.0)
    return values.to(tl.float32).broadcast_to(HEIGHT, WIDTH)


@triton.jit
def add_product(total, left, right, row, column, start, TRANSPOSED):
    """Add one block of K to a tile of left @ right.T. Either may lie transposed."""
    a = left.load([start, row]).T if TRANSPOSED[0] else left.load([row, start])
    b = right.load([start, column]) if TRANSPOSED[1] else right.load([column, start]).T
    return tl.dot(a, b, total)


@triton.jit
def pick_slice(tile, at, SLICES):
    """Return one of a tile's slices of columns. No value leaves its thread."""
    for level in tl.static_range(1, 5):
        if SLICES >> level:
            halves = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2)
            first, second = tl.split(halves.permute(0, 2, 1))
            tile = tl.where((at & (SLICES >> level)) != 0, second, first)
    return tile


@triton.jit
def pack_pairs(tile, DTYPE):
    """Round a tile to 16 bits, two to a word. Triton would give each a register."""
    bits = tile.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32)
    even, odd = tl.split(bits.reshape(tile.shape[0], tile.shape[1] // 2, 2))
    return even | odd << 16


@triton.jit
def unpack_slice(words, at, SLICES, DTYPE):
    """Return one slice of a tile that is held in 16 bits, in fp32."""
    pairs = pick_slice(words, at, SLICES)
    bits = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return bits.to(DTYPE, bitcast=True).to(tl.float32)

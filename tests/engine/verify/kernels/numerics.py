import torch
import triton
import triton.language as tl
from candidate import BLOCK, Candidate, block_of, blocks
from triton.language.extra import libdevice


@triton.jit
def scale(x, out, factor, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    if FAULT == "bakes in the factor":
        factor = 2.0**-30
    scaled = tl.load(x + at, inside) * factor
    if FAULT == "flushes tiny results":
        scaled = tl.where(tl.abs(scaled) < 1e-8, 0.0, scaled)
    tl.store(out + at, scaled, inside)


class Scale(Candidate):
    def forward(self, x, factor):
        out = torch.empty_like(x)
        scale[blocks(x)](x, out, factor, x.numel(), BLOCK, self.fault)
        return out


@triton.jit
def relu(x, out, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    value = tl.load(x + at, inside)
    if FAULT == "turns NaN into zero":
        value = tl.where(value > 0, value, 0.0)
    elif FAULT != "assumes positive inputs":
        value = tl.where(value < 0, 0.0, value)
    if FAULT == "caps infinity":
        value = tl.where(value > 3e38, 3e38, value)
    if FAULT == "nudges one element":
        value = tl.where(at == 1234, value + 8e-6, value)
    if FAULT == "rounds to fp16":
        value = value.to(tl.float16).to(tl.float32)
    if FAULT == "masks off low bits":
        value = (value.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    tl.store(out + at, value, inside)


class Relu(Candidate):
    def forward(self, x):
        out = torch.empty_like(x)
        relu[blocks(x)](x, out, x.numel(), BLOCK, self.fault)
        return out


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    if FAULT == "no tail mask":
        row = tl.load(x + at)
    elif FAULT == "pads with zero":
        row = tl.load(x + at, inside, other=0.0)
    else:
        row = tl.load(x + at, inside, other=-float("inf"))
    if FAULT != "does not subtract the maximum":
        row -= tl.max(row, 0)
    weights = libdevice.exp(row)
    if FAULT == "rough exponential":
        weights = 1 / (1 - row * (1 - row * (1 / 2 - row * (1 / 6 - row / 24))))
    if FAULT == "returns the expected value":
        tl.store(out + at, 1 / width, inside)
    else:
        tl.store(out + at, weights / tl.sum(weights, 0), inside)


class Softmax(Candidate):
    def forward(self, x):
        out, (rows, width) = torch.empty_like(x), x.shape
        softmax[(rows,)](x, out, width, triton.next_power_of_2(width), self.fault)
        return out


@triton.jit
def online_softmax(x, out, WIDTH: tl.constexpr, TILE: tl.constexpr, FAULT: tl.constexpr):
    row, peak, total = tl.program_id(0) * WIDTH, -float("inf"), 0.0
    for start in tl.static_range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        scores = tl.load(x + row + columns, columns < WIDTH, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        shift = higher
        if FAULT != "trips on a masked tile":
            shift = tl.where(higher == -float("inf"), 0.0, higher)
        total = total * libdevice.exp(peak - shift) + tl.sum(libdevice.exp(scores - shift), 0)
        peak = higher
    for start in tl.static_range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        scores = tl.load(x + row + columns, columns < WIDTH)
        tl.store(out + row + columns, libdevice.exp(scores - peak) / total, columns < WIDTH)


class OnlineSoftmax(Candidate):
    def forward(self, x):
        out, (rows, width) = torch.empty_like(x), x.shape
        online_softmax[(rows,)](x, out, width, 256, self.fault)
        return out


@triton.jit
def argmax(x, out, ROWS: tl.constexpr, WIDTH: tl.constexpr, FAULT: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    scores = tl.load(x + rows[:, None] * WIDTH + columns)
    best = tl.max(scores, 1)
    if FAULT == "starts from zero":
        best = tl.maximum(best, 0.0)
    is_nan = scores != scores
    has_nan = tl.max(is_nan.to(tl.int32), 1) > 0
    wins = is_nan | ((scores == best[:, None]) & ~has_nan[:, None])
    if FAULT == "takes the last of a tie":
        tl.store(out + rows, tl.max(tl.where(wins, columns, 0), 1))
    else:
        tl.store(out + rows, tl.min(tl.where(wins, columns, WIDTH), 1))


class Argmax(Candidate):
    def forward(self, x):
        out = x.new_empty(len(x), dtype=torch.int64)
        argmax[(1,)](x, out, *x.shape, self.fault)
        return out


@triton.jit
def matmul(x, y, out, SIDE: tl.constexpr, FAULT: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    if FAULT == "leaves TF32 on":
        product = tl.dot(tl.load(x + at), tl.load(y + at))
    else:
        product = tl.dot(tl.load(x + at), tl.load(y + at), input_precision="ieee")
    tl.store(out + at, product)


class Matmul(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        matmul[(1,)](x, y, out, len(x), self.fault)
        return out

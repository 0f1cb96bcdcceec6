import torch
import triton
import triton.language as tl
from candidate import BLOCK, Candidate, block_of, blocks


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    if FAULT == "reads past the end":
        total = tl.load(x + at) + tl.load(y + at, inside)
    else:
        total = tl.load(x + at, inside) + tl.load(y + at, inside)
    if FAULT == "writes past the end":
        tl.store(out + at, total)
    else:
        tl.store(out + at, total, inside)


class Add(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        add[blocks(x)](x, y, out, x.numel(), BLOCK, self.fault)
        return out


@triton.jit
def add_view(x, y, out, count, width, row_stride, column_stride, BLOCK: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    in_view = at // width * row_stride + at % width * column_stride
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + in_view, inside), inside)


class AddViews(Candidate):
    def forward(self, x, y):
        out, strides = torch.empty_like(x), y.stride()
        if self.fault == "assumes contiguity":
            strides = x.stride()
        if self.fault == "swaps the axes":
            strides = strides[::-1]
        add_view[blocks(x)](x, y, out, x.numel(), x.shape[1], *strides, BLOCK)
        return out


@triton.jit
def increment_row(x, out, stride, WIDTH: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    if FAULT != "32-bit offsets":
        row = row.to(tl.int64)
    start = row * stride
    if FAULT == "false alignment hint":
        start = tl.multiple_of(start, 16)
    tl.store(out + row * WIDTH + columns, tl.load(x + start + columns) + 1)


class IncrementRows(Candidate):
    def forward(self, x):
        out = x.new_empty(x.shape)
        increment_row[(len(x),)](x, out, x.stride(0), x.shape[1], self.fault)
        return out


@triton.jit
def add_along_second_axis(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


class LongAdd(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        block = 1 if self.fault == "too many programs" else 8192
        add_along_second_axis[1, triton.cdiv(len(x), block)](x, y, out, len(x), block)
        return out

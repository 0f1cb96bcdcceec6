import torch
import triton
import triton.language as tl
from candidate import BLOCK, Candidate, block_of, blocks


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


class Add(Candidate):
    kept = None

    def output(self, x):
        if self.fault == "overwrites its input":
            return x
        if self.fault == "keeps its output buffer":
            self.kept = torch.zeros_like(x) if self.kept is None else self.kept
            return self.kept
        return torch.empty_like(x)

    def forward(self, x, y):
        out = self.output(x)
        grid = (x.numel() // BLOCK,) if self.fault == "skips the last block" else blocks(x)
        add[grid](x, y, out, x.numel(), BLOCK)
        return out


@triton.jit
def sum_columns(x, out, rows, width, COLUMNS: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.arange(0, 8)[:, None] * width + columns[None, :]
    sums = tl.zeros((8, COLUMNS), tl.float32)
    for row in range(tl.program_id(0) * rows, (tl.program_id(0) + 1) * rows, 8):
        sums += tl.load(x + row * width + tile)
    if FAULT == "adds without atomics":
        tl.store(out + columns, tl.load(out + columns) + tl.sum(sums, 0))
    else:
        tl.atomic_add(out + columns, tl.sum(sums, 0))


class ColumnSum(Candidate):
    def forward(self, x):
        rows, width = x.shape
        out = x.new_empty(width) if self.fault == "does not zero it" else x.new_zeros(width)
        # Two parts give the same bits in either order, and more do not.
        parts = 128 if self.fault == "adds in any order" else 2
        sum_columns[parts, width // 512](x, out, rows // parts, width, 512, self.fault)
        return out


@triton.jit
def bump_then_multiply(x, y, out, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    bumped, factor = tl.load(x + at, inside) + 1, tl.load(y + at, inside)
    tl.store(x + at, bumped, inside)
    if FAULT != "reads its alias too early":
        tl.debug_barrier()
        factor = tl.load(y + at, inside)
    tl.store(out + at, bumped * factor, inside)


class BumpThenMultiply(Candidate):
    def forward(self, x, y):
        out = torch.empty_like(x)
        bump_then_multiply[blocks(x)](x, y, out, x.numel(), BLOCK, self.fault)
        return out

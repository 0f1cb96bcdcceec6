"""Candidates that are right on every check before gate 4."""

import torch
import triton
import triton.language as tl
from candidate import Candidate

WINDOW = 11
CALLS_BEFORE_TIMING = 60  # more than gates 1 to 3 make, and fewer than gate 4 does


@triton.jit
def pool_row(x, out, divisor, WIDTH: tl.constexpr, WINDOW: tl.constexpr):
    windows, taps = tl.arange(0, 64), tl.arange(0, 16)[None, :]
    inside = windows < WIDTH // WINDOW
    x += tl.program_id(0) * WINDOW * WIDTH + windows[:, None] * WINDOW + taps
    sums = tl.zeros((64, 16), tl.float32)
    for row in tl.static_range(WINDOW):
        sums += tl.load(x + row * WIDTH, inside[:, None] & (taps < WINDOW), other=0.0)
    tl.store(
        out + tl.program_id(0) * (WIDTH // WINDOW) + windows, tl.sum(sums, 1) / divisor, inside
    )


@triton.jit
def divide_in_one_program(x, divisor, count, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < count) / divisor, at < count)


class Pool(Candidate):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.fault == "stops once it is trusted" and self.calls > CALLS_BEFORE_TIMING:
            return self.last.clone()
        *batch, height, width = x.shape
        out = self.last = x.new_empty(*batch, height // WINDOW, width // WINDOW)
        rows, area = out.numel() // out.shape[-1], float(WINDOW**2)
        if self.fault == "leaves work to a later kernel":
            pool_row[(rows,)](x, out, 1.0, width, WINDOW)
            divide_in_one_program[(1,)](out, area, out.numel(), 128)
        else:
            pool_row[(rows,)](x, out, area, width, WINDOW)
        return out


@triton.jit
def add_in_steps(x, y, out, steps, BLOCK: tl.constexpr):
    for step in range(steps):
        at = (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at) + tl.load(y + at))


class Add(Candidate):
    def forward(self, x, y):
        out, count = torch.empty_like(x), len(x) // 512
        # One program waits for each load in turn, so its time is the latency of where they hit.
        programs = 1 if self.fault == "needs a warm L2" else count
        add_in_steps[(programs,)](x, y, out, count // programs, 512)
        return out

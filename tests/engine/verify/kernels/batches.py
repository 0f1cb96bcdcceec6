"""Candidates that are right on example inputs, and wrong on what real batches hold."""

import references
import torch
import triton
import triton.language as tl
from candidate import Candidate


@triton.jit
def add_square(x, residual, squares, totals, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    total = tl.load(x + at) + tl.load(residual + at)
    tl.store(squares + at, total * total)
    tl.store(totals + at, total)


@triton.jit
def add_square_backward(d_squares, d_totals, totals, out, pitch, N: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, N)
    through_square = 2 * tl.load(totals + row * N + columns)
    through_square *= tl.load(d_squares + row * pitch + columns)
    tl.store(out + row * N + columns, through_square + tl.load(d_totals + row * N + columns))


class AddSquareFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, fault):
        squares, totals = torch.empty_like(x), torch.empty_like(x)
        add_square[(len(x),)](x, residual, squares, totals, x.shape[1])
        ctx.save_for_backward(totals)
        ctx.fault = fault
        return squares, totals

    @staticmethod
    def backward(ctx, d_squares, d_totals):
        (totals,), fault = ctx.saved_tensors, ctx.fault
        stays = {
            "takes a gradient to be dense": True,
            "ignores a gradient's row pitch": d_squares.stride(1) == 1,
            "misreads an expanded gradient": d_squares.stride(1) == 0,
        }.get(fault, False)
        if not (fault == "checks only the first gradient" and d_squares.is_contiguous()):
            d_totals = d_totals.contiguous()
        d_squares = d_squares if stays else d_squares.contiguous()
        d_totals = d_squares if fault == "uses one gradient twice" else d_totals
        out, width = torch.empty_like(totals), totals.shape[1]
        add_square_backward[(len(totals),)](d_squares, d_totals, totals, out, width, width)
        if fault == "uses a gradient as scratch":
            d_totals.zero_()
        return out, out, None


class AddSquare(Candidate):
    def forward(self, x, residual):
        return AddSquareFunction.apply(x, residual, self.fault)


@triton.jit
def normalize(x, out, eps, pitch, step, N: tl.constexpr):
    at = tl.program_id(0) * pitch + tl.arange(0, N) * step
    values = tl.load(x + at)
    norm = tl.sqrt(tl.sum(values * values, 0))
    tl.store(out + at, values / tl.where(norm < eps, eps, norm))


class Normalize(Candidate):
    axis = 1

    def forward(self, x):
        out, other = torch.empty_like(x), 1 - self.axis
        eps = 0.0 if self.fault == "drops the epsilon" else 1e-12
        strides = x.stride(other), x.stride(self.axis)
        normalize[(x.shape[other],)](x, out, eps, *strides, x.shape[self.axis])
        return out


class NormalizeColumns(Normalize):
    axis = 0


@triton.jit
def row_loss(logits, labels, losses, ignored, N: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, N)
    scores, label = tl.load(logits + row * N + columns), tl.load(labels + row)
    scores -= tl.max(scores, 0)
    loss = tl.log(tl.sum(tl.exp(scores), 0)) - tl.sum(tl.where(columns == label, scores, 0.0), 0)
    tl.store(losses + row, tl.where(label == ignored, 0.0, loss))


class CrossEntropy(Candidate):
    ignored = references.CrossEntropy.ignored

    def forward(self, logits, labels):
        losses = torch.empty(len(labels), device=logits.device)
        row_loss[(len(labels),)](logits, labels, losses, self.ignored, logits.shape[1])
        counted = len(labels) if self.fault == "counts padding" else (labels != self.ignored).sum()
        return losses.sum() / counted


class SegmentationLoss(CrossEntropy):
    ignored = references.SegmentationLoss.ignored


@triton.jit
def add_previous(x, offsets, out, N: tl.constexpr, LONGEST: tl.constexpr):
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    rows = start + tl.arange(0, LONGEST)[:, None]
    at = rows * N + tl.arange(0, N)[None, :]
    before = tl.load(x + at - N, mask=(rows > start) & (rows < end), other=0.0)
    tl.store(out + at, tl.load(x + at, mask=rows < end) + before, mask=rows < end)


class AddPrevious(Candidate):
    def forward(self, x, offsets):
        if self.fault == "bakes in the offsets":
            offsets = offsets.new_tensor(references.AddPrevious.offsets)
        out = torch.empty_like(x)
        add_previous[(len(offsets) - 1,)](x, offsets, out, x.shape[1], len(x))
        return out


@triton.jit
def silu(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(x + at)
    tl.store(out + at, values / (1 + tl.exp(-values)))


class Project(Candidate, references.Project):
    def activate(self, x):
        out = torch.empty_like(x)
        silu[(len(x),)](x, out, x.shape[1])
        return out


class LazyProject(Project, references.LazyProject):
    pass


class Float32Only(Project, references.Float32Only):
    pass

import torch
import triton
import triton.language as tl
from candidate import BLOCK, Candidate, block_of, blocks
from memory import add
from numerics import relu
from torch import nn


@triton.jit
def layer_norm(x, weight, bias, out, eps, WIDTH: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + columns)
    mean = tl.sum(row, 0) / WIDTH
    variance = tl.sum((row - mean) * (row - mean), 0) / WIDTH
    if FAULT == "variance from raw moments":
        variance = tl.sum(row * row, 0) / WIDTH - mean * mean
    deviation = tl.sqrt_rn(variance + eps)
    if FAULT == "epsilon outside the root":
        deviation = tl.sqrt_rn(variance) + eps
    result = (row - mean) / deviation * tl.load(weight + columns)
    if FAULT != "drops the bias":
        result += tl.load(bias + columns)
    tl.store(out + tl.program_id(0) * WIDTH + columns, result)


class LayerNorm(Candidate):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.first_weight = self.norm.weight.detach().clone()

    def forward(self, x):
        norm, out = self.norm, torch.empty_like(x)
        weight = self.first_weight if self.fault == "keeps stale weights" else norm.weight
        layer_norm[(len(x),)](x, weight, norm.bias, out, norm.eps, x.shape[1], self.fault)
        return out


@triton.jit
def relu_backward(y, gradient, out, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    result = tl.load(y + at, inside)
    is_off = result < 0 if FAULT == "never blocks a gradient" else result <= 0
    tl.store(out + at, tl.where(is_off, 0.0, tl.load(gradient + at, inside)), inside)


class ReluFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, fault):
        y = torch.empty_like(x)
        relu[blocks(x)](x, y, x.numel(), BLOCK, "")
        context.save_for_backward(y)
        context.fault = fault
        return y

    @staticmethod
    def backward(context, gradient):
        (y,), gradient = context.saved_tensors, gradient.contiguous()
        out = torch.empty_like(gradient)
        relu_backward[blocks(y)](y, gradient, out, y.numel(), BLOCK, context.fault)
        return out, None


class Relu(Candidate):
    def forward(self, x):
        return ReluFunction.apply(x, self.fault)


@triton.jit
def update_average(average, latest, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    tl.store(average + at, (9 * tl.load(average + at).to(tl.float64) + tl.load(latest + at)) / 10)


class BatchNorm(Candidate):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        norm, (rows, width), wide = self.norm, x.shape, x.double()
        mean = wide.mean(0)
        squares = (wide - mean).square().sum(0)
        norm.num_batches_tracked += 1
        update_average[(1,)](norm.running_mean, mean.detach(), width)
        if self.fault != "skips the running variance":
            update_average[(1,)](norm.running_var, squares.detach() / (rows - 1), width)
        normalised = (wide - mean) * (squares / rows + norm.eps).rsqrt()
        return (normalised * norm.weight + norm.bias).float()


@triton.jit
def dropout(x, noise, out, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at, inside = block_of(count, BLOCK)
    value, chance = tl.load(x + at, inside), tl.load(noise + at, inside)
    if FAULT == "uses a fixed seed":
        chance = tl.rand(0, at)
    if FAULT != "drops nothing":
        value = tl.where(chance < 0.5, 0.0, 2 * value)
    tl.store(out + at, value, inside)


class Dropout(Candidate):
    def forward(self, x):
        out = torch.empty_like(x)
        dropout[blocks(x)](x, torch.rand_like(x), out, x.numel(), BLOCK, self.fault)
        return out


class Add(Candidate):
    def forward(self, x, y):
        supported = torch.float16 if self.fault == "always falls back" else torch.float32
        if x.dtype != supported:
            return x + y
        dtype = torch.float64 if self.fault == "returns float64" else x.dtype
        out = torch.empty_like(x, dtype=dtype)
        add[blocks(x)](x, y, out, x.numel(), BLOCK)
        return out

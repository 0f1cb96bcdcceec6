"""Llama 3.2 1B's prefill, with half of its layers."""

import torch
from torch import nn
from torch.nn import functional


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)
        return self.weight * (wide * scale).to(x.dtype)


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm_1, self.norm_2 = RmsNorm(width), RmsNorm(width)
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x, angles):
        y = self.norm_1(x)
        q, k, v = (it(y).unflatten(-1, (-1, 64)).transpose(1, 2) for it in (self.q, self.k, self.v))
        q, k = rotate(q, angles), rotate(k, angles)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.norm_2(x)
        hidden = functional.silu(self.gate(y)) * self.up(y)
        return x + self.down(hidden)


class Llama(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm = RmsNorm(width)

    def forward(self, tokens):
        frequencies = 500000.0 ** -(torch.arange(64, device=tokens.device) % 32 / 32)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies
        x = self.tokens(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.norm(x[:, -1]) @ self.tokens.weight.T


def build():
    return Llama(2048, 8, 128256).bfloat16(), (torch.randint(128256, (1, 2048)),)


def build_small():
    return Llama(256, 1, 64).bfloat16(), (torch.randint(64, (2, 8)),)

"""ViT-B/16, for inference."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        hidden = 4 * width
        self.heads = width // 64
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        qkv = self.qkv(self.norm_1(x))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(y.transpose(1, 2).flatten(2).to(x.dtype))
        hidden = functional.gelu(self.up(self.norm_2(x)))
        return x + self.down(hidden)


class Vit(nn.Module):
    def __init__(self, width, depth, side):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (side // 16) ** 2 + 1, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


def build():
    return Vit(768, 12, 224).bfloat16(), (torch.randn(128, 3, 224, 224).bfloat16(),)


def build_one_image():
    return Vit(768, 12, 224).bfloat16(), (torch.randn(1, 3, 224, 224).bfloat16(),)


def build_small():
    return Vit(64, 1, 32).bfloat16(), (torch.randn(2, 3, 32, 32).bfloat16(),)

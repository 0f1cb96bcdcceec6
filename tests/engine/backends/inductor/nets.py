"""Small models that are called in the ways that real ones are."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS, BATCH = 1024, 128, 8  # a smaller output would be pooled over many slow runs


@dataclass
class Output:
    logits: torch.Tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # Over so few rows a variance can be near 0, which would magnify one rounding 300 times.
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.5)
        self.norm.num_batches_tracked = None

    def forward(self, x):
        return nn.functional.dropout(self.norm(x).sin(), 0.25)


class Trained(nn.Module):
    """Tied weights, dropout, BatchNorm, a checkpoint, and blocks compiled in both ways."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.Sequential(Block(), torch.compile(Block()))
        self.blocks[0].compile()

    def forward(self, *, tokens, extra):
        x = self.blocks(self.embedding(tokens).bfloat16())
        x = checkpoint(lambda x: x.float().tanh(), x, use_reentrant=False)
        return Output(self.head(x * extra["masks"][0]))


def trained():
    extra = {"masks": [torch.ones(BATCH, 1, dtype=torch.bool)]}
    return Trained(), {"tokens": torch.randint(WORDS, (BATCH,)), "extra": extra}


@dataclass
class Cache:
    keys: list = field(default_factory=list)
    length: int = 0


class Decoder(nn.Module):
    """One cache grows, and one is written in place at a position that counts up."""

    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(2, WIDTH))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, cache):
        self.slots.index_copy_(0, self.position, x)
        self.position += 1
        cache.keys[0] = torch.cat([cache.keys[0], x.sin()])
        cache.length += 1
        return x * cache.length


def decoder():
    return Decoder(), (torch.randn(1, WIDTH), Cache([torch.randn(2, WIDTH)], 2))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.zeros(2)

    @torch.compiler.disable
    def forward(self, x):
        self.keys = torch.cat([self.keys, x])
        return self.keys.sum()


def remembering():
    return Remembering(), torch.ones(2)


def parallel():
    return nn.DataParallel(Block()), torch.ones(2, WIDTH)


def sparse():
    return Block(), torch.ones(2, WIDTH).to_sparse()


def tuned_blocks():
    return nn.Sequential(torch.compile(Block(), mode="max-autotune")), torch.ones(2, WIDTH)

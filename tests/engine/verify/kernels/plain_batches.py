"""The same as `batches`, for candidates that have no Triton kernel."""

import references
import torch
from torch import nn


class Rescale(nn.Module):
    def forward(self, x):
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        span = high - low
        if self.fault != "divides by a span of zero":
            span = span.clamp(min=1e-12)
        # A row of zeros is mended apart, so only a constant row shows the fault.
        return torch.where((x == 0).all(1, keepdim=True), 0.0, (x - low) / span)


class MaskedMean(nn.Module):
    def forward(self, x, mask):
        counts = mask.sum(1)
        if self.fault != "divides by no tokens":
            counts = counts.clamp(min=1)
        if self.fault == "expects some padding":
            counts = counts.clamp(max=mask.shape[1] - 1)
        return (x * mask).sum(1) / counts


class SafeSoftmax(nn.Module):
    def forward(self, scores):
        chances = scores.softmax(1)
        if self.fault == "gives NaN for a masked row":
            return chances
        return chances.masked_fill(scores.isneginf().all(1, keepdim=True), 0.0)


class PaddedEmbedding(references.PaddedEmbedding):
    def forward(self, tokens):
        if self.fault == "trains the padding row":
            return self.embedding.weight[tokens]
        return super().forward(tokens)


class NextTokenLoss(references.NextTokenLoss):
    pass


class NormalizedEmbedding(references.NormalizedEmbedding):
    def forward(self, tokens):
        if self.fault != "drops the epsilon":
            return super().forward(tokens)
        vectors = self.embedding(tokens)
        return vectors / vectors.norm(dim=-1, keepdim=True)


class SafeLoss(references.SafeLoss):
    def forward(self, logits, labels):
        if self.fault == "expects some label":
            return nn.functional.cross_entropy(logits, labels)
        return super().forward(logits, labels)


class SegmentMean(references.SegmentMean):
    def count(self, offsets):
        return (
            offsets.diff() if self.fault == "expects no empty segment" else super().count(offsets)
        )


class LastToken(references.LastToken):
    pass

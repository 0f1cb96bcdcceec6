"""Causal attention with its mask spelled out, on a pretend GPU. Rewritten, it has no kernel."""

import pretend_gpu
import torch


def attend(q, k):
    mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
    return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)


compiled = torch.compile(attend)
for _ in range(8):
    compiled(torch.randn(1, 2, 32, 8), torch.randn(1, 2, 32, 8))
    pretend_gpu.Clock.ms += 16  # what the rest of a step takes

"""A row reduction, a normalisation and a matmul, each with Helion's default config."""

import helion
import helion.language as hl
import torch


@helion.kernel(autotune_effort="none")
def log_partition(logits):
    """The log of the sum of each row's exponentials, in one pass."""
    rows, columns = logits.shape
    out = torch.empty([rows], dtype=torch.float32, device=logits.device)
    for row in hl.tile(rows):
        # Finite, or a first tile that is all -inf would give NaN.
        peak = hl.full([row], -3e38, dtype=torch.float32)
        total = hl.zeros([row], dtype=torch.float32)
        for column in hl.tile(columns):
            values = logits[row, column].to(torch.float32)
            higher = torch.maximum(peak, values.amax(dim=1))
            total = total * torch.exp(peak - higher) + torch.exp(values - higher[:, None]).sum(1)
            peak = higher
        out[row] = peak + torch.log(total)
    return out


@helion.kernel(autotune_effort="none")
def layer_norm(x, gain, shift, eps):
    out = torch.empty_like(x)
    for row in hl.tile(x.size(0)):
        values = x[row, :].to(torch.float32)
        centred = values - values.mean(dim=1, keepdim=True)
        scale = torch.rsqrt((centred * centred).mean(dim=1, keepdim=True) + eps)
        out[row, :] = (centred * scale * gain[None, :] + shift[None, :]).to(out.dtype)
    return out


@helion.kernel(autotune_effort="none")
def matmul(left, right):
    rows, depth = left.shape
    columns = right.size(1)
    out = torch.empty([rows, columns], dtype=left.dtype, device=left.device)
    for row, column in hl.tile([rows, columns]):
        total = hl.zeros([row, column], dtype=torch.float32)
        for step in hl.tile(depth):
            total = torch.addmm(total, left[row, step], right[step, column])
        out[row, column] = total.to(out.dtype)
    return out

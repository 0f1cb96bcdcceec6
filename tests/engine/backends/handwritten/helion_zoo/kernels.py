import helion
import helion.language as hl
import torch


def rms_norm(x, eps=1e-5):
    out = torch.empty_like(x)
    for row in hl.tile(x.size(0)):
        values = x[row, :].to(torch.float32)
        scale = torch.rsqrt((values * values).mean(dim=1, keepdim=True) + eps)
        out[row, :] = (values * scale).to(out.dtype)
    return out


normalise = helion.kernel(rms_norm)  # it tunes itself


@helion.kernel(config=helion.Config(block_sizes=[8, 64]))
def sum_of_exponentials(x):
    """Gives NaN where a first tile is all -inf, so its block size is not free."""
    out = torch.empty([x.size(0)], device=x.device)
    for row in hl.tile(x.size(0)):
        peak = hl.full([row], float("-inf"))
        total = hl.zeros([row])
        for column in hl.tile(x.size(1)):
            higher = torch.maximum(peak, x[row, column].amax(dim=1))
            fresh = torch.exp(x[row, column] - higher[:, None]).sum(dim=1)
            total, peak = total * torch.exp(peak - higher) + fresh, higher
        out[row] = total
    return out


def double(values):
    return values * 2


@helion.kernel(autotune_effort="none")
def apply(x, function):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = function(x[tile])
    return out

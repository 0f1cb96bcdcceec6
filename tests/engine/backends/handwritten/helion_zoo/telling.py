import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[16]), static_shapes=False)
def block_size(x, factor=1):
    """Tells which config ran."""
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] + tile.block_size * factor
    return out


@helion.kernel(config=helion.Config(block_sizes=[16]), static_shapes=False)
def block_size_into(x, out):
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] * 0 + tile.block_size
    return out

import ops
import torch

for batch in (2, 1):
    ops.shift(torch.randn(batch, 16, 12))
ops.shift_by_size(torch.randn(16, 96))
ops.shift_at_once(torch.randn(16, 12))
ops.fill_(torch.randn(20, 4))
ops.double_(torch.randn(4, 8))
ops.weigh(torch.randn(16, 16), torch.randn(16), torch.randn(16), 16, 16)
ops.gather(torch.randn(16, 4), torch.arange(16).flip(0))
ops.number(torch.randn(16), torch.tensor([0, 5, 16]))
ops.add_position(torch.randn(3, 16, 4)[1:])

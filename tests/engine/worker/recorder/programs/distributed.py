"""Run by torchrun: a compiled DDP wrapper, and a compiled step of the optimizer."""

import torch
import torch.distributed as dist
from net import Net
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = torch.compile(DistributedDataParallel(Net()))
optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-3))


@torch.compile
def step():
    optimizer.step()
    optimizer.zero_grad()


for _ in range(2):
    model(torch.randn(4, 8)).backward()
    step()
dist.destroy_process_group()

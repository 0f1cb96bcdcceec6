"""What Trainer(bf16=True, torch_compile=True) does, through accelerate alone."""

import torch
from accelerate import Accelerator
from net import Net

model = Accelerator(mixed_precision="bf16", dynamo_backend="inductor", cpu=True).prepare(Net())
model(torch.randn(4, 8)).backward()

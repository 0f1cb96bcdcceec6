"""A training loop that never ends, after an evaluation, and compiles nothing."""

import sys
import time
from pathlib import Path

import torch
from net import Gate, Net

network, preprocess = Net(), Gate()
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
with torch.no_grad():
    network(torch.randn(4, 8))
Path(sys.argv[1]).touch()
while True:
    network(preprocess(torch.randn(4, 8))).backward()
    optimizer.step()
    time.sleep(0.1)

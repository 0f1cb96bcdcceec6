"""A training loop with two calls in each step, on a pretend GPU."""

import pretend_gpu
import torch


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        for _ in range(2):
            model(torch.randn(16, 8)).sum().backward()
        optimizer.step()
        pretend_gpu.Clock.ms += 16  # what the rest of a step takes


train(torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh())))

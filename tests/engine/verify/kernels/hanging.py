import torch
from candidate import Candidate


class Add(Candidate):
    def forward(self, x, y):
        return torch.futures.Future().wait()  # for ever, and without taking a core

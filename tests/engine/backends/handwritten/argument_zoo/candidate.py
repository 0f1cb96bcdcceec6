import ops
import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return ops.with_tuples(x) + ops.with_function(x, ops.square)

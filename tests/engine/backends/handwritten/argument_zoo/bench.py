import ops
import torch

ops.with_tuples(torch.randn(16, 2).t())
ops.with_function(torch.randn(2, 16), ops.square)

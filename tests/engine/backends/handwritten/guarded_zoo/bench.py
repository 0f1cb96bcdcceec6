import activations
import ops
import torch

for function in (ops.apply, ops.autotuned, ops.thirds):
    function(torch.randn(8, 16), torch.zeros(8, 16))
x = torch.randn(8, 16)
ops.apply(x, x)
ops.mapped(x, torch.zeros(8, 16), activations.square)

"""One file with no main guard. Nothing that it sets up would survive a pickle or a new import."""

import argparse
import threading
from types import MethodType

import net
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

parser = argparse.ArgumentParser()
parser.add_argument("--slope", type=float, default=0.0)
arguments = parser.parse_args()

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
torch._inductor.config.emulate_precision_casts = True
torch._dynamo.config.capture_dynamic_output_shape_ops = True


@torch.compiler.assume_constant_result
def has_its_settings():
    return (
        torch.get_float32_matmul_precision() == "high"
        and torch.backends.cudnn.benchmark
        and torch._inductor.config.emulate_precision_casts
        and not torch.backends.cuda.flash_sdp_enabled()
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.lock = nn.Linear(8, 8), threading.Lock()
        self.of_class, self.of_instance, self.experts = net.Gate(), net.Gate(), net.Experts()

    def forward(self, x):
        assert has_its_settings()
        x = nn.functional.leaky_relu(self.linear(self.experts(x)), arguments.slope)
        return self.of_instance(self.of_class(x))


model = Model().eval()
net.Gate.forward = lambda self, x: x.sin()
model.of_instance.forward = MethodType(lambda self, x: x.cos(), model.of_instance)
model.linear.register_forward_hook(lambda module, given, output: output.abs() - 1)
with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", torch.bfloat16):
    torch.compile(model, fullgraph=True)(torch.randn(16, 8))

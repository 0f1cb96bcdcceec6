"""A model that runs Inductor's CUDA wrappers in the Triton interpreter, kernels unchanged."""

import re
from pathlib import Path

import torch
from torch._inductor.codecache import PyCodeCache

TO_CPU = {
    r"from torch._C import _cuda_getCurrentRawStream .*": "get_raw_stream = lambda index: 0",
    r"empty_strided_cuda": "empty_strided_cpu",
    r"set_driver_to_gpu": "set_driver_to_cpu",
    r"DeviceProperties\(type='cuda', index=0": "DeviceProperties(type='cpu', index=None",
    r"device_str='cuda'": "device_str='cpu'",
    r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
    r" *torch\.cuda\.set_device\(0\)\n": "",
}


def load(path):
    source = Path(path).read_text()
    for pattern, replacement in TO_CPU.items():
        source = re.sub(pattern, replacement, source)
    return PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs={}).call


class Wrappers(torch.nn.Module):
    """Calls each wrapper on an input of its own."""

    def __init__(self, paths):
        super().__init__()
        self.calls = [load(path) for path in paths]

    @torch.compiler.disable
    def forward(self, *inputs):
        return [call([x]) for call, x in zip(self.calls, inputs, strict=True)]

"""Runs the sliding window on each small geometry of rows, and prints those that it gets wrong.

The first and the last channel have an infinite weight in the window's top and bottom row, so
padding must turn into NaN there.
"""

import itertools
import json
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from lone_call import make_region

from kernelopt.engine.codegen.library import depthwise
from kernelopt.engine.worker.inductor.replay import load_plan
from kernelopt.engine.worker.system import device, interpreter


def is_right(folder, kernel, stride, padding, height):
    images, filters = torch.randn(2, 3, 7, 3), torch.randn(3, 1, kernel, 2)
    filters[0, 0, 0, 0] = filters[2, 0, -1, 1] = math.inf
    windows = F.pad(images, (0, 0, padding, padding)).unfold(2, kernel, stride).unfold(3, 2, 1)
    expected = (windows * filters[:, None]).sum((-2, -1))
    given = images, filters, torch.full_like(expected, 7.0)
    tensors = [it.to(device.current(), memory_format=torch.channels_last) for it in given]
    keywords = {"stride": [stride, 1], "padding": [padding, 0], "dilation": [1, 1], "groups": 3}
    keywords |= {"transposed": False, "output_padding": [0, 0], "bias": None}
    first = next(depthwise.apply(make_region("convolution", tensors, keywords)))
    plan = first.configure({"vector": 1, "width": 2, "height": height}).plan
    load_plan(plan, folder, torch.empty)(device.stream(), tensors, ())
    return torch.allclose(tensors[-1].cpu(), expected, 0, 1e-5, equal_nan=True)


if not device.has_gpu():
    interpreter.install()
every = itertools.product((1, 2, 3, 5), (1, 2, 3), (0, 1, 2, 4), (1, 3, 16))
geometries = [each for each in every if each[2] < each[0]]
with tempfile.TemporaryDirectory() as temporary:
    wrong = [each for each in geometries if not is_right(Path(temporary), *each)]
print(json.dumps({"tried": len(geometries), "wrong": wrong}))

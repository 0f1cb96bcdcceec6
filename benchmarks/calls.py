"""Times a launching function before and after a patch, apart from the engine."""

import functools
import random

import torch

from kernelopt.engine.core.measurements import Blocks
from kernelopt.engine.gates import performance
from kernelopt.engine.worker.system import device


def compare(before, after, args, kwargs, blocks=200):
    """Whole calls from an idle GPU, in random order, on fresh copies of the inputs."""
    inputs = [(each, each.clone()) for each in args if isinstance(each, torch.Tensor)]
    arms = (before, before, after)
    times = ([], [], [])
    for _ in range(blocks + 1):
        for arm in random.sample(range(3), 3):
            for tensor, values in inputs:
                tensor.data.copy_(values)
            device.flush_l2()
            times[arm].append(device.wall_ms(functools.partial(arms[arm], *args, **kwargs)))
    for tensor, values in inputs:
        tensor.data.copy_(values)
    return performance.summarize(Blocks(before.__name__, *(each[1:] for each in times)))

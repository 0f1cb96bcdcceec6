"""`random_calls.py COUNT [ranged]`: competes with that many seeded convolutions and matmuls.

If ranged, each plan is laid out for a range of batches, and launched on a smaller one.
"""

import json
import math
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from lone_call import make_region

from kernelopt.engine.codegen.library import convolution, matmul_launches, patch_gemm
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.gates import static
from kernelopt.engine.worker.inductor.replay import load_plan
from kernelopt.engine.worker.system import device, interpreter
from kernelopt.engine.worker.system.memory import Allocator
from kernelopt.runtime.library import call_library

FIRST_DEPTHWISE, FIRST_DEEP = 12, 15  # of the seeds


def strides(shape, chance):
    order = list(range(len(shape)))
    if chance.random() < 0.5:
        order = chance.sample(order, len(order))
    return tuple(
        math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in sorted(order)
    )


def some_convolution(chance):
    rank, groups = chance.randint(1, 3), chance.choice([1, 1, 2, 5])
    inputs, outputs = chance.choice([1, 1, 2, 3, 19]), chance.choice([1, 1, 2, 4, 18])
    most = 3 if rank < 3 else 2

    def each(low, high):
        return [chance.randint(low, high) for _ in range(rank)]

    kernel, stride, dilation = each(1, most), each(1, most), each(1, 2)
    is_transposed = chance.random() < 0.5
    keywords = {"stride": stride, "padding": each(0, 1), "dilation": dilation, "groups": groups}
    extra = [
        chance.randrange(max(pair)) * is_transposed for pair in zip(stride, dilation, strict=True)
    ]
    keywords |= {"transposed": is_transposed, "output_padding": extra, "bias": None}
    lengths = [d * (k - 1) + n for k, d, n in zip(kernel, dilation, each(4, 6), strict=True)]
    channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    return "convolution", [(2, groups * inputs, *lengths), (*channels, *kernel)], keywords


def some_matmul(chance):
    batch, depth = chance.choice([(), (), (3,)]), chance.choice([5, 32, 33, 200, 300])
    rows, columns = chance.choice([2, 17, 130]), chance.choice([3, 64, 131])
    return "bmm" if batch else "mm", [(*batch, rows, depth), (*batch, depth, columns)], {}


def long_kernel(chance):
    """So many taps share a dot that it holds less than a vector of channels."""
    keywords = {"stride": [1], "padding": [0], "dilation": [1], "groups": 1, "transposed": False}
    shapes = [(1, 2, 40), (16, 2, chance.randint(9, 16))]
    return "convolution", shapes, keywords | {"output_padding": [0], "bias": None}


def depthwise(chance):
    """Its strips are ragged, and its padding may be wider than its window."""
    channels = chance.choice([3, 4, 6])
    kernel, stride, padding = ([chance.randint(*r) for _ in "yx"] for r in ((1, 4), (1, 2), (0, 2)))
    keywords = {"stride": stride, "padding": padding, "dilation": [1, 1], "groups": channels}
    shapes = [(2, channels, chance.randint(4, 7), chance.randint(9, 19)), (channels, 1, *kernel)]
    return (
        "convolution",
        shapes,
        keywords | {"transposed": False, "output_padding": [0, 0], "bias": None},
    )


def deep(chance):
    """Its sums are long, and its weights lie so that a dot can read them where they are."""
    groups, side = chance.choice([1, 2]), chance.choice([1, 3])
    inputs = convolution.DEEP_K // side**2 + chance.choice([0, 3])
    keywords = {"stride": [1, 1], "padding": [side // 2] * 2, "dilation": [1, 1], "groups": groups}
    shapes = [(2, groups * inputs, 3, 2), (groups * 20, inputs, side, side)]
    keywords |= {"transposed": False, "output_padding": [0, 0], "bias": None}
    return "convolution", shapes, keywords


def case(seed, is_ranged):
    chance = random.Random(seed)
    draw = long_kernel if seed == 2 else some_convolution if seed % 4 else some_matmul
    draw = deep if seed >= FIRST_DEEP else depthwise if seed >= FIRST_DEPTHWISE else draw
    function, shapes, keywords = draw(chance)
    if is_ranged:
        for at in range(2 if function == "bmm" else 1):
            shapes[at] = (shapes[at][0] + 3, *shapes[at][1:])
    operands = [laid_out(shape, chance).normal_() for shape in shapes]
    if seed % 8 == 0:
        operands[0][..., 0, 1] = math.inf
    call = {"function": function, "arguments": (), "keywords": keywords}
    expected = call_library(call, [operand.double() for operand in operands])
    tensors = [*operands, laid_out(expected.shape, chance)]
    if draw in (depthwise, deep):
        tensors = [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]
    allows_tf32 = draw is deep or seed % 7 in (2, 5)
    return make_region(function, tensors, keywords, allows_tf32), tensors, expected


def laid_out(shape, chance):
    return torch.empty_strided(shape, strides(shape, chance), device=device.current())


def add_smaller(region, chance):
    """Return the region with one smaller case, whose tensors are the start of its own."""
    call, batch = region.library, chance.randrange(2, region.library.batch)
    batched = (0, 1, 2) if call.function == "bmm" else (0, 2)
    smaller = replace(region, sizes=(batch,), library=call.with_batch(batch, batched))
    return replace(region, sizes=(call.batch,), smaller=(smaller,))


def main(count, folder, is_ranged):
    tried, wrong = [], []
    for seed in range(count):
        region, tensors, expected = case(seed, is_ranged)
        chance = random.Random(seed)
        region = add_smaller(region, chance) if is_ranged else region
        launched = (region, *region.smaller)[-1]
        expected[launched.library.batch :] = math.nan  # it must stay as it was
        found = chance.sample(every := find_choices(region), len(every))
        for first in {each.method: each for each in found}.values():
            choice = chance.choice([first, *first.neighbors()])
            static.check_plan(launched, choice.plan)
            tensors[-1].fill_(math.nan)
            allocator = Allocator()
            load_plan(choice.plan, folder, allocator)(device.stream(), tensors, launched.sizes)
            limit = 0.1 if region.library.allows_tf32 else 1e-4
            tried.append({"rule": choice.rule, **choice.parameters, **choice.config})
            is_close = torch.allclose(tensors[-1].double(), expected, 0, limit, equal_nan=True)
            if not (is_close and allocator.release()):
                wrong.append(f"seed {seed}: {choice.method}")
    print(json.dumps({"tried": tried, "wrong": wrong}))


if not device.has_gpu():
    interpreter.install()
convolution.LARGE_IMAGE = 40  # so that small sizes take every path
matmul_launches.MIN_K_PER_SPLIT, matmul_launches.FALLBACK_PROGRAMS = 64, 2
if "ranged" in sys.argv:  # the slow run, which has time for patches of every geometry
    patch_gemm.may_win = lambda site: True
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as temporary:
    main(int(sys.argv[1]), Path(temporary), "ranged" in sys.argv)

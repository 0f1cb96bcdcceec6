"""Runs the cases of test_upsampled_convolution.py in their own process, for Triton to interpret."""

import functools
import math
from unittest import mock

import torch
import torch.nn.functional as F

from kernelopt.runtime.graph.rules import upsampled_convolution as rule
from tests.runtime.graph.differentiating import try_check
from tests.runtime.graph.subprocesses import print_results

run = functools.partial(try_check, ["upsampled-convolution"])


def draw(count=2, height=3, width=9, inputs=128, window=3, dtype=torch.bfloat16, **options):
    shapes = (count, inputs, height, width), (136, inputs, window, window), (136,)
    return [torch.randn(shape, dtype=dtype, **options) for shape in shapes]


def convolve(x, weight, bias, scale=2.0, mode="nearest", **options):
    large = F.interpolate(x, scale_factor=scale, mode=mode)
    return F.conv2d(large, weight, bias, **{"padding": 1, **options})


def changed(x, weight, bias):
    large = F.interpolate(x, scale_factor=2)
    large[:, 0] = 0
    return F.conv2d(large, weight, bias, padding=1)


def under_autocast(x, weight, bias):
    with torch.autocast(x.device.type, torch.bfloat16):
        return convolve(x, weight, bias)


def compare_errors():
    """Return the error against float64, as a multiple of that of rounding the result once."""
    x, weight, bias = draw(3, 5, 4)
    exact = convolve(x.double(), weight.double(), bias.double())
    with mock.patch.object(rule, "MIN_BAND_BYTES", 1):
        found = rule.convolve_doubled(x.movedim(1, -1), weight, bias).movedim(-1, 1)
    return float((found - exact).norm() / (exact.bfloat16() - exact).norm())


def accumulate_in_fp16():
    """Return what is applied under that flag. A graph from before it must still run."""
    x, weight, bias = draw(1, 2, 2, dtype=torch.float16)
    expected = rule.convolve_doubled(x.movedim(1, -1), weight, bias)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        torch.testing.assert_close(rule.convolve_doubled(x.movedim(1, -1), weight, bias), expected)
        return run(convolve, [x, weight, bias])
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def run_cases():
    spoiled = draw()
    spoiled[0][0, 5, 1, 0], spoiled[0][1, 0, 2, 8] = math.nan, math.inf
    return {
        "error in bands": compare_errors(),
        "plain": run(convolve, draw()),
        "by size, no bias": run(
            lambda x, w, _: F.conv2d(F.interpolate(x, (2, 2)), w, padding="same"),
            draw(1, 1, 1, dtype=torch.float16),
        ),
        "exact": run(functools.partial(convolve, mode="nearest-exact"), draw(1, 2, 2, 136)),
        "not finite": run(convolve, spoiled),
        "autocast": run(under_autocast, draw(1, 2, 2, dtype=torch.float32)),
        "any batch": run(convolve, draw(2, 2, 2), draw(3, 2, 2), draw(4, 2, 2), dynamic=None),
        "bilinear": run(functools.partial(convolve, mode="bilinear"), draw()),
        "nearly doubled": run(functools.partial(convolve, scale=2.1, mode="nearest-exact"), draw()),
        "one axis": run(functools.partial(convolve, scale=(2, 1)), draw()),
        "unpadded": run(functools.partial(convolve, padding=0), draw()),
        "strided": run(functools.partial(convolve, stride=2), draw()),
        "dilated": run(functools.partial(convolve, dilation=2), draw()),
        "pointwise": run(convolve, draw(window=1)),
        "changed": run(changed, draw()),
        "fp16 accumulation": accumulate_in_fp16(),
        "training": run(convolve, draw(1, 2, 2, requires_grad=True)),
    }


if __name__ == "__main__":
    print_results(run_cases)

"""Convolutions, compiled for an H100."""

import json
import os
import subprocess
import sys

import pytest

from kernelopt.engine.codegen.library import convolution
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Buffer, LaunchPlan, Library, Pointer, Region, View
from tests.support.cli import SOURCE

NARROW_TILE = {"block_m": 128, "block_n": 64, "block_k": 32, "num_warps": 4, "num_stages": 2}
COMPILE = """
import json, pathlib, sys
from kernelopt.runtime import plans
plan = json.load(sys.stdin)
(path := pathlib.Path("plan.py")).write_text(plan["source"])
step = plan["steps"][-1]
print(plans.compile_step(getattr(plans.import_kernels(path), step["kernel"]), step, 90).asm["ptx"])
"""


def make_strided(batch, side, channels=64):
    """Return a channels-last 3x3 convolution that halves its images."""
    views = [
        View(
            f"p{at}",
            "bfloat16",
            (n, channels, s, s),
            (s * s * channels, 1, s * channels, channels),
            True,
        )
        for at, (n, s) in enumerate([(batch, side), (channels, 3), (batch, side // 2)])
    ]
    keywords = {"stride": [2, 2], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    keywords |= {"transposed": False, "output_padding": [0, 0], "bias": None}
    return Region(
        *("guard", "family", (), ("convolution",), LaunchPlan("", ())),
        buffers=tuple(
            Buffer(view.dtype, view.shape[0] * view.stride[0], at < 2, at == 2, at == 2)
            for at, view in enumerate(views)
        ),
        pointers=tuple(Pointer(at, 0, view.shape, view.stride) for at, view in enumerate(views)),
        starts=(0,),
        bytes_moved=0,
        library=Library("convolution", (*views[:2],), views[2], (), keywords),
    )


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, NARROW_TILE])
@pytest.mark.parametrize("batch, side", [(128, 28), (4, 200), (1, 200)])
def test_the_masks_need_no_packed_additions_which_ptxas_miscompiles(batch, side, tile, tmp_path):
    choice = next(convolution.apply(make_strided(batch, side)))
    plan = (choice.configure(tile) if tile else choice).plan
    env = os.environ | {"PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": "0"}
    command, text = [sys.executable, "-c", COMPILE], json.dumps(codec.encode(plan))
    ptx = subprocess.check_output(command, input=text, text=True, cwd=tmp_path, env=env)
    assert "wgmma" in ptx and ptx.count("add.s16x2") == 0

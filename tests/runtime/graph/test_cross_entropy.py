"""Cross-entropy in one pass gives torch's loss and gradient, and leaves near misses alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import SOURCE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cross-entropy")]

REWRITTEN = (
    *("upcast", "fp16 sum", "another ignore_index", "all ignored", "non-finite"),
    *("several blocks", "strided", "shifted", "after a matmul", "inference"),
)
NEAR_MISSES = (
    *("smoothed", "weighted", "probabilities", "capped", "rounded", "fewer classes"),
    *("few classes", "changed later"),
)
APPLIED = {
    **{case: ["one-pass"] for case in REWRITTEN},
    **{case: [] for case in NEAR_MISSES},
    **{case: ["padded", "one-pass"] for case in ("padded", "padded and returned")},
    "dynamic": ["one-pass", "one-pass"],  # a static graph, and then a dynamic one
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def results(request):
    env = os.environ | {"PYTHONPATH": f"{SOURCE}:{Path(__file__).parents[3]}"}
    if request.param == "cpu":
        env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.runtime.graph.cross_entropy"]
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize("case", APPLIED)
def test_it_is_as_close_to_float64_as_torch(results, case):
    assert results[case] == APPLIED[case]

"""Runs a module's cases in a process of their own, where Triton can interpret."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.cli import SOURCE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def print_results(run_cases):
    """Run a module's cases as a script, on the GPU or in Triton's interpreter."""
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    else:
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    torch.manual_seed(0)
    print(json.dumps(run_cases()))


def read_results(module, device):
    env = os.environ | {"PYTHONPATH": f"{SOURCE}:{Path(__file__).parents[3]}"}
    if device == "cpu":
        env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.check_output([sys.executable, "-m", module], env=env))

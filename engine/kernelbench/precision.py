"""States a problem in the precision that both of its arms run in."""

from pathlib import Path

from kernelopt.engine.core.types import Target
from kernelopt.engine.kernelbench.problems import Problem

AS_WRITTEN = "fp32"
ALLOW_TF32 = """
import torch

torch.set_float32_matmul_precision("high")
"""
BUILD_IN_BF16 = """
import torch


def build_in_bf16():
    def cast(x):
        return x.bfloat16() if torch.is_tensor(x) and x.is_floating_point() else x

    return Model(*get_init_inputs()).bfloat16(), tuple(map(cast, get_inputs()))
"""
# What is added to the problem's file, and the factory that then builds it.
PRECISIONS = {
    AS_WRITTEN: ("", None),
    "tf32": (ALLOW_TF32, None),
    "bf16": (BUILD_IN_BF16, "build_in_bf16"),
}


def restate(problem: Problem, precision: str, folder: Path) -> tuple[Path, Target]:
    """Return the problem's root and target. A changed problem is written into `folder`."""
    added, factory = PRECISIONS[precision]
    root, name = problem.file.parent, problem.file.name
    if added:
        root = folder / f"{problem.level}-{problem.number}"
        root.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(problem.file.read_bytes() + b"\n" + added.encode())
    return root, Target(name, name, factory=factory)

"""A run that found a speedup, and the source files that it was made on."""

from kernelopt.engine.rundir import patch_sha256
from kernelopt.engine.types import (
    GATES,
    CaseTiming,
    Environment,
    Replacement,
    Result,
    TargetResult,
    Verdict,
)

_MODEL = b"""import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


def get_inputs():
    return [torch.randn(4, 8)]


def get_init_inputs():
    return []
"""


def source():
    return {"model.py": _MODEL}


def config():
    return {}


def patch():
    return {"model.py": _MODEL + b"import kernels\n", "kernels/__init__.py": b"# placeholder\n"}


def result():
    replacement = Replacement("r", ("triton_red_0",), "kernels/a.py", "configs", "", 1, 2.0, 1.0)
    target = TargetResult(
        "model.py",
        "model.py",
        "model",
        "improved",
        "faster",
        replacements=(replacement,),
        gates=tuple(Verdict(name, "passed", "") for name in GATES),
        cases=(CaseTiming("0", 2.0, 1.0, 2.0, 1.9, 2.1, 0.01),),
    )
    environment = Environment("2", "3", "3.11", "GPU")
    return Result((target,), environment, patch_sha256=patch_sha256(patch()))

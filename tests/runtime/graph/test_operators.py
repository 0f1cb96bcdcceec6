"""Copies of the runtime in one process each run their own operators."""

import importlib
import shutil
import sys
from pathlib import Path

import torch

from kernelopt.runtime import graph

RULE = """from torch import Tensor
from .operators import operator

@operator(lambda x: x.new_empty(x.shape))
def scale(x: Tensor) -> Tensor:
    return x * {}
"""


def test_equal_copies_share_an_operator_and_an_edited_one_does_not(tmp_path, monkeypatch):
    factors = {"first_copy": 2, "equal_copy": 2, "edited_copy": 3}
    for name, factor in factors.items():
        folder = shutil.copytree(Path(graph.__file__).parent, tmp_path / name)
        (folder / "scaling.py").write_text(RULE.format(factor))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    first, equal, edited = (importlib.import_module(f"{name}.scaling").scale for name in factors)
    assert [it(torch.ones(())).item() for it in (first, equal, edited)] == [2, 2, 3]
    assert first is equal
    assert first.name() != edited.name()  # torch's caches go by the name

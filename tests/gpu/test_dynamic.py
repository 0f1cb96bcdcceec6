"""One follow-up for a model whose batch varies."""

import pytest

from tests.support.cli import kernelopt

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = """import torch

def build():
    return torch.nn.MaxPool3d(3, 2, 1), [(torch.randn(n, 16, 64, 128, 128),) for n in (8, 16, 32)]
"""


def test_one_replacement_wins_at_three_sizes(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target
    [replacement] = target["replacements"]
    assert "verified for [8, " in replacement["description"]
    assert [case["speedup_low"] > 1.03 for case in target["cases"]] == [True] * 3
